"""MAP denoising and inpainting, under an Ising prior for two colors and total variation otherwise."""

from typing import Any

import numpy as np

from sepset.errors import EvidenceError
from sepset.inference.api import infer
from sepset.runtime.options import Options, validate_non_negative
from sepset.utils.typing import Flags
from sepset.vision.binary_denoising import build_binary_model
from sepset.vision.grayscale_denoising import ChannelDenoiser
from sepset.vision.validation import as_image, as_real_array, group_equal_channels, require_finite, subsample_rows

_COLOR_SAMPLE_PIXELS = 64  # these usually show a third color, which avoids a scan of the image


def denoise(
    image: Any,
    mask: Any = None,
    *,
    noise: float | None = None,
    smoothness: float = 1.0,
    return_model: bool = False,
    threads: int | None = None,
) -> Any:
    """Remove noise from an image or a volume, and fill in its missing pixels.

    An image of two colors gets the exact optimum under an Ising prior. Any other image is denoised channel by channel
    under a total-variation prior.

    Parameters
    ----------
    image : array-like
        Real values of shape (H, W), (H, W, channels) or (D, H, W, channels). Masked entries count as missing.
    mask : array-like of bool, optional
        True where a pixel is missing. Only those pixels may be NaN.
    noise : float, optional
        For an image of two colors, the fraction of flipped pixels. For any other, the standard deviation in the
        image's units. By default it is estimated, and noise that cannot be distinguished from texture is retained.
    smoothness : float, default 1.0
        A factor on the strength of the prior, which is chosen to minimize the estimated error.
    return_model : bool, default False
        Whether to return the model too.
    threads : int, optional
        The maximum number of threads, which does not affect the result. By default, all cores are used.

    Returns
    -------
    denoised : ndarray
        The clean image, with the shape and the dtype of `image`.
    model : PairwiseMRF or list of PairwiseMRF
        Only if `return_model` is true. It is a list if several distinct channels are denoised separately.

    Raises
    ------
    EvidenceError
        If `image` or `mask` is invalid, or every pixel is missing.
    Unsupported
        If `noise` or `smoothness` is negative, or `noise` is at least 0.5 for an image of two colors.
    TooCostly
        If the requested model does not fit in memory.

    Examples
    --------
    >>> import numpy as np
    >>> from sepset.vision import denoise
    >>> clean = np.tri(40, dtype=bool)
    >>> noisy = clean ^ (np.random.default_rng(0).random(clean.shape) < 0.1)
    >>> print((denoise(noisy) != clean).mean() < 0.03)
    True
    """
    pixels = as_image(image)
    smoothness = validate_non_negative("smoothness", smoothness)
    if noise is not None:
        noise = validate_non_negative("noise", noise)
    thread_count = Options({"threads": threads}).threads
    is_observed = _build_observed_mask(mask, image, pixels.shape[:-1])
    if not is_observed.all():
        fill_color = pixels[np.unravel_index(is_observed.argmax(), is_observed.shape)]
        pixels = np.where(is_observed[..., None], pixels, fill_color)
    require_finite(pixels, advice=" Mark missing pixels in mask.")

    palette = _find_binary_palette(pixels)
    if palette is not None:
        model = build_binary_model((pixels == palette[1]).all(axis=-1), is_observed, noise, smoothness)
        result = palette[infer(model, threads=thread_count).mpe().to_array()].reshape(np.shape(image))
        return (result, model) if return_model else result

    result = pixels.copy()
    models = []
    for channel, equal_channels in group_equal_channels(pixels).items():
        denoiser = ChannelDenoiser(np.ascontiguousarray(pixels[..., channel]), is_observed, noise, smoothness)
        if return_model:
            models.append(denoiser.build_model())
        result[..., equal_channels] = denoiser.compute_map_values(thread_count)[..., None]
    result = result.reshape(np.shape(image))
    if not return_model:
        return result
    return result, models if len(models) > 1 else models[0]


def _build_observed_mask(mask: Any, image: Any, shape: tuple[int, ...]) -> Flags:
    """Return which pixels are missing neither in `mask` nor in the mask of a masked array."""
    if np.ma.isMA(image):
        is_missing = np.ma.getmaskarray(image).reshape(*shape, -1).any(axis=-1)
    else:
        is_missing = np.zeros(shape, bool)
    if mask is not None:
        mask_values = as_real_array(mask, "mask")
        if mask_values.shape not in (shape, np.shape(image)):
            raise EvidenceError(f"mask has shape {mask_values.shape}, but the image's pixels have shape {shape}.")
        is_missing |= (mask_values != 0).reshape(*shape, -1).any(axis=-1)
    if is_missing.all():
        raise EvidenceError("Every pixel is marked as missing. mask must be true only where a pixel is missing.")
    return np.asarray(~is_missing)


def _find_binary_palette(pixels: Any) -> Any:
    """Return the darker and the lighter color, or None if the image has more than two."""
    colors = pixels.reshape(-1, pixels.shape[-1])
    first_color = colors[0]
    for color_sample in (subsample_rows(colors, _COLOR_SAMPLE_PIXELS), colors):
        is_different = (color_sample != first_color).any(axis=1)
        second_color = color_sample[is_different.argmax()]
        if (is_different & (color_sample != second_color).any(axis=1)).any():
            return None
    return np.array(sorted([first_color, second_color], key=lambda color: sum(color.tolist())), pixels.dtype)
