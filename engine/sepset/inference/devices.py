"""The backends that the options `backend` and `device` make available."""

from typing import Any

from sepset.errors import InvalidArgument, Unsupported
from sepset.plugin import Backend
from sepset.registry import get_registry
from sepset.utils.names import format_values, suggestion

CPU = "cpu"


def get_device(backend: object) -> str:
    """Return the name of the device on which a backend runs."""
    return getattr(backend, "device", CPU)


def find_backends(backend_name: str | None, device: str) -> dict[str, Backend]:
    """Return the backends on the CPU and on `device`, or else the named one after those that accelerate it there."""
    backends = get_registry().backends
    if backend_name is None:
        devices = (CPU, device)
        return {name: backend for name, backend in backends.items() if getattr(backend, "device", CPU) in devices}
    candidates = {}
    if device != CPU:
        for name, backend in backends.items():
            if get_device(backend) == device and backend_name in getattr(backend, "accelerates", ()):
                candidates[name] = backend
    candidates[backend_name] = backends[backend_name]
    return candidates


def require_devices(backend_name: str | None, device: Any) -> None:
    """Raise an error unless `device`, and the device of a named backend, are known, available and consistent."""
    if backend_name is None and device is None:
        return
    registry = get_registry()
    backend_device = CPU if backend_name is None else get_device(registry.backends[backend_name])
    if device is None:
        device = backend_device
    if isinstance(device, str) and device == CPU == backend_device:
        return
    device_names = sorted({CPU, *map(get_device, registry.backends.values())})
    if not isinstance(device, str) or device not in device_names:
        raise InvalidArgument(
            f"device must be one of {format_values(device_names)}, but got {device!r}."
            f"{suggestion(device, device_names)}{registry.format_load_failures()}"
        )
    if backend_device not in (CPU, device):
        raise InvalidArgument(f"The backend {backend_name!r} runs on {backend_device!r}, but device is {device!r}.")
    backends = [backend for backend in registry.backends.values() if get_device(backend) == device]
    if backend_name is not None and backend_device == device:
        backends = [registry.backends[backend_name]]
    errors = []
    for backend in backends:
        try:
            if hasattr(backend, "require_device"):
                backend.require_device()
            return
        except Unsupported as error:  # another package may reach the device through another library
            errors.append(error)
    raise errors[0]
