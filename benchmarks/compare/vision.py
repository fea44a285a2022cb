"""Comparisons of graph cuts with PyMaxflow and gco, and the accuracy of the image functions."""

import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import images
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row

_POTTS_TABLE = 1 - np.eye(2)
_TILE_SIZE = 64
_LARGE_CUT_SCRIPT = """
import resource, time, numpy as np, sepset as ss
rng = np.random.default_rng(0)
unary_energy = rng.standard_normal((3000, 4000, 2))
unary_energy[..., 1] += np.sin(np.arange(3000) / 40)[:, None] * np.sin(np.arange(4000) / 50)
weights = [rng.random((2999, 4000)), rng.random((3000, 3999))] if {has_edge_weights} else 0.7
ss.infer(ss.PairwiseMRF.grid(unary_energy[:9, :9], 1 - np.eye(2))).mpe()
start_time = time.perf_counter()
ss.infer(ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(2), weights)).mpe().to_array()
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def compare_binary_cut(size: str) -> Comparison:
    noise_type, side_length = size.split("-")
    unary_energy, weights = images.generate_binary_energy(int(side_length), noise_type)
    if not np.ndim(weights[0]):
        weights = weights[0]

    def compute_energy(labels: Any) -> float:
        return ss.PairwiseMRF.grid(unary_energy, _POTTS_TABLE, weights).energy(labels)

    def compute_sepset_cut(_: Any) -> Any:
        return ss.infer(ss.PairwiseMRF.grid(unary_energy, _POTTS_TABLE, weights)).mpe().to_array()

    def compute_pymaxflow_cut(_: Any) -> Any:
        import maxflow

        graph = maxflow.Graph[float](unary_energy.size // 2, unary_energy.size)
        nodes = graph.add_grid_nodes(unary_energy.shape[:2])
        vertical_stencil, horizontal_stencil = np.eye(9)[[7, 5]].reshape(2, 3, 3)
        if isinstance(weights, float):
            graph.add_grid_edges(nodes, weights, vertical_stencil + horizontal_stencil, symmetric=True)
        else:
            graph.add_grid_edges(nodes, np.pad(weights[0], ((0, 1), (0, 0))), vertical_stencil, symmetric=True)
            graph.add_grid_edges(nodes, np.pad(weights[1], ((0, 0), (0, 1))), horizontal_stencil, symmetric=True)
        graph.add_grid_tedges(nodes, unary_energy[..., 1], unary_energy[..., 0])
        graph.maxflow()
        return graph.get_grid_segments(nodes)

    peer_factories = {"PyMaxflow": [partial(Implementation, compute_pymaxflow_cut, compute_energy)]}
    return Comparison([None] * 3, partial(Implementation, compute_sepset_cut, compute_energy), peer_factories, 1e-4)


def _minimize_grid_energy(*arrays: Any) -> Any:
    return ss.infer(ss.PairwiseMRF.grid(*arrays), approximate=True).mpe()


def report_stereo_energies() -> None:
    import gco

    print_header("pair", "Sepset (s)", "gco (s)", "ratio", "Sepset's energy", "gco's", "lower bound")
    for name in images.STEREO_SETTINGS:
        unary_energy, pair_energy, weights = images.build_stereo_model(name)
        sepset_seconds, assignment = measure_call(partial(_minimize_grid_energy, unary_energy, pair_energy, weights), 3)
        run_expansions = partial(gco.cut_grid_graph, unary_energy, pair_energy, *weights, n_iter=-1)
        peer_seconds, peer_labels = measure_call(run_expansions, 2, max_seconds=5)
        peer_energy = ss.PairwiseMRF.grid(unary_energy, pair_energy, weights).energy(peer_labels)
        energies = [f"{energy:,.0f}" for energy in (-assignment.log_score, peer_energy, -assignment.info.upper)]
        print_row(
            name, f"{sepset_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / sepset_seconds:.1f}", *energies
        )


def _run_swaps(*arrays: Any) -> Any:
    return ss.infer(ss.PairwiseMRF.grid(*arrays), "graph-cut", moves="swap").mpe()


def report_stereo_swaps() -> None:
    import gco

    print_header("pair", "Sepset (s)", "gco (s)", "ratio", "Sepset's energy", "gco's")
    for name in images.STEREO_SETTINGS:
        unary_energy, pair_energy, weights = images.build_stereo_model(name)
        sepset_seconds, assignment = measure_call(partial(_run_swaps, unary_energy, pair_energy, weights), 2)
        run_peer = partial(gco.cut_grid_graph, unary_energy, pair_energy, *weights, n_iter=-1, algorithm="swap")
        peer_seconds, peer_labels = measure_call(run_peer, 2, max_seconds=5)
        peer_energy = ss.PairwiseMRF.grid(unary_energy, pair_energy, weights).energy(peer_labels)
        energies = [f"{energy:,.0f}" for energy in (-assignment.log_score, peer_energy)]
        print_row(
            name, f"{sepset_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / sepset_seconds:.1f}", *energies
        )


def report_large_cut() -> None:
    print_header("weights", "seconds", "GB")
    for title, has_edge_weights in (("one", False), ("on each edge", True)):
        script = _LARGE_CUT_SCRIPT.format(has_edge_weights=has_edge_weights)
        seconds, peak_bytes = map(float, subprocess.check_output([sys.executable, "-c", script], text=True).split())
        print_row(title, f"{seconds:.1f}", f"{peak_bytes / 1e9:.2f}")


def report_image_accuracy() -> None:
    from sepset.vision import denoise, segment, stereo

    print_header("function", "input", "seconds", "result")
    clean_image = images.load_image("binary/ai-clean.png", "L")
    seconds, denoised_image = measure_call(partial(denoise, images.load_image("binary/ai-noisy.png", "L")), 2)
    print_row("denoise", "binary", f"{seconds:.2f}", f"{(denoised_image != clean_image).mean():.2%} wrong")
    _report_grayscale_denoising()
    for name in images.GRABCUT_IMAGE_NAMES:
        image, scribbles, true_mask = images.load_grabcut_image(name)
        seconds, labels = measure_call(partial(segment, image, scribbles), 2)
        intersection_over_union = images.compute_intersection_over_union(labels == 2, true_mask)
        print_row("segment", name, f"{seconds:.2f}", f"IoU {intersection_over_union:.3f}")
    for name, settings in images.STEREO_SETTINGS.items():
        left_image, right_image, true_disparities = images.load_stereo_pair(name)
        seconds, disparities = measure_call(partial(stereo, left_image, right_image, settings.label_count), 2)
        is_bad_pixel = np.abs(disparities - true_disparities) > 1
        print_row("stereo", name, f"{seconds:.2f}", f"{is_bad_pixel[true_disparities > 0].mean():.1%} off by over 1")


def _report_grayscale_denoising() -> None:
    from skimage import data, metrics, restoration

    from sepset.vision import denoise

    for image_name, noise_sd in (("camera", 0.08), ("coins", 0.05), ("moon", 0.15), ("astronaut", 0.1)):
        clean_image = getattr(data, image_name)() / 255
        noisy_image = clean_image + np.random.default_rng(0).normal(0, noise_sd, clean_image.shape)
        denoise_with_peer = partial(restoration.denoise_tv_chambolle, channel_axis=-1 if clean_image.ndim > 2 else None)
        for title, function in (("denoise", denoise), ("scikit-image's Chambolle", denoise_with_peer)):
            seconds, denoised_image = measure_call(partial(function, noisy_image), 5)
            psnr_decibels = metrics.peak_signal_noise_ratio(clean_image, denoised_image)
            print_row(title, f"{image_name}, sd {noise_sd}", f"{seconds:.3f}", f"{psnr_decibels:.1f} dB")


def _split_into_tiles(name: str) -> list[list[np.ndarray]]:
    """Return X, y, test X and test y: the two colors of a checkerboard over a photograph and its mask."""
    image, _, mask = images.load_grabcut_image(name)
    labels = np.select([mask == 0, mask == 255], [0, 1], -1)
    tile_lists: list[list[np.ndarray]] = [[], [], [], []]
    for row, column in np.ndindex(*np.array(mask.shape) // _TILE_SIZE):
        tile = np.s_[_TILE_SIZE * row : _TILE_SIZE * (row + 1), _TILE_SIZE * column : _TILE_SIZE * (column + 1)]
        parity = (row + column) % 2
        tile_lists[2 * parity].append(image[tile])
        tile_lists[2 * parity + 1].append(labels[tile])
    return tile_lists


def report_pixel_crf() -> None:
    from sepset.crf import PixelCRF

    splits = {"generated": (*images.generate_scenes(10, 128, 10), *images.generate_scenes(10, 128, 11))}
    splits |= {name: _split_into_tiles(name) for name in images.GRABCUT_IMAGE_NAMES}
    print_header("images", "unary part", "PixelCRF", "fit (s)")
    for name, (X, y, test_X, test_y) in splits.items():
        unary_error = 1 - PixelCRF(sweeps=0).fit(X, y).score(test_X, test_y)
        seconds, crf = measure_call(partial(PixelCRF().fit, X, y))
        print_row(name, f"{unary_error:.2%}", f"{1 - crf.score(test_X, test_y):.2%}", f"{seconds:.1f}")


BENCHMARKS = {
    "binary_cut": ComparisonJob(
        "A binary cut, from arrays to labels",
        compare_binary_cut,
        [f"{noise_type}-{side_length}" for side_length in (64, 128, 512, 2048) for noise_type in ("flips", "noise")],
    ),
    "stereo_energies": ReportJob(
        "approximate=True beside gco's expansions, from arrays to labels", report_stereo_energies
    ),
    "stereo_swaps": ReportJob("Swap moves beside gco's, from arrays to labels", report_stereo_swaps),
    "large_cut": ReportJob("A 12-megapixel binary cut, and the peak memory of its whole process", report_large_cut),
    "image_accuracy": ReportJob("denoise, segment and stereo with their defaults", report_image_accuracy),
    "pixel_crf": ReportJob("PixelCRF's error rate on held-out images, beside that of its unary part", report_pixel_crf),
}
