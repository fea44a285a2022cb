"""The samplers in the registry that may work on a query."""

from sepset.inference.devices import find_backends
from sepset.plugin import Backend
from sepset.runtime.options import Options


def find_samplers(options: Options) -> dict[str, Backend]:
    """Find the registered samplers that run on the CPU or on the requested device.

    Parameters
    ----------
    options : Options
        The options of the call.

    Returns
    -------
    dict
        The backend of each sampler, and each other backend with the attribute `sampling = True`, by name.
    """
    backends = find_backends(None, options.device)
    return {name: backend for name, backend in backends.items() if getattr(backend, "sampling", False)}
