"""Finding devices, and choosing the default one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import os
import warnings
from types import ModuleType

from rnnx.backends.device import Device, Listing
from rnnx.backends.errors import DeviceError, SettingError
from rnnx.backends.runtime.scopes import Scope

# Each is a package, imported on first use, with these functions:
#   select(choice) -> Device      `choice` is what follows the colon, or ""
#   listings() -> list[Listing]
#   and those that _PREFERENCE names
# One that gives a device raises DeviceError, with the cause and the cure, where it has none.
BACKENDS = ("cuda", "opencl", "cpu", "numpy")

# What `auto` tries before NumPy, in order: a backend, and its function that gives a device.
_PREFERENCE = (("cuda", "automatic"), ("opencl", "best_gpu"), ("cpu", "automatic"), ("opencl", "best_cpu"))

DeviceSpec = Device | str | None

_chosen: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)

chosen = _chosen.get  # the device that `use` has made the default, if any


def _backend(name: str) -> ModuleType:
    return importlib.import_module(f"rnnx.backends.{name}")


@functools.cache
def _automatic() -> Device:
    problems = []
    for name, function in _PREFERENCE:
        if name not in BACKENDS:
            continue
        try:
            found: Device = getattr(_backend(name), function)()
        except SettingError:
            raise
        except DeviceError as error:
            problems += str(error).splitlines()
        else:
            return found
    advice = "\n".join(dict.fromkeys(problems))
    warnings.warn(
        f"rnnx runs on NumPy, its slowest backend.\n{advice}\nRNNX_BACKEND=numpy silences this.", stacklevel=2
    )
    return _resolve("numpy")


@functools.cache
def _resolve(spec: str) -> Device:
    name, _, choice = (part.strip() for part in spec.lower().partition(":"))
    if name in ("", "auto") and not choice:
        return _automatic()
    if name not in BACKENDS:
        raise DeviceError(
            f"A device (RNNX_BACKEND) must be one of auto, {', '.join(BACKENDS)}, optionally with :NUMBER or :NAME "
            f"as in opencl:pocl; got {spec!r}. `rnnx devices` lists what this machine has."
        )
    found: Device = _backend(name).select(choice)
    return found


def device(spec: DeviceSpec = None) -> Device:
    """The device that a name stands for. One that cannot be used raises a `DeviceError`.

    Args:
        spec: A name, such as "numpy", "cpu", "cuda" or "opencl:radeon". None is the current default.

    Returns:
        A device, with `.backend`, `.name` and `.emulated`.

    Example:
        ```python
        import rnnx

        assert rnnx.device("numpy").backend == "numpy"
        ```
    """
    if isinstance(spec, Device):
        return spec
    if spec is None:
        return _chosen.get() or _resolve(os.environ.get("RNNX_BACKEND", ""))
    if not isinstance(spec, str):
        raise DeviceError(f"A device must be a name such as 'opencl:0', or come from rnnx.device(); got {spec!r}.")
    return _resolve(spec)


def listings() -> list[Listing]:
    return [entry for name in BACKENDS for entry in _backend(name).listings()]


def advice() -> str | None:
    """How to do better than the default device, on the same hardware."""
    default = device()
    if default._torch_name != "cpu" or default.backend == "cpu" or not _backend("cpu").listings()[0].device:
        return None
    return "RNNX_BACKEND=cpu runs on the same processor, and would be quicker, above all for steps and small batches."


def devices() -> list[Device]:
    """Every device that works. `rnnx devices` also shows those that do not, and why.

    Example:
        ```python
        import rnnx

        for device in rnnx.devices():
            print(device.backend, device.name)
        ```
    """
    return [entry.device for entry in listings() if entry.device is not None]


def use(spec: DeviceSpec) -> Scope:
    """Make `spec` the default device inside a `with` block, or in a decorated function.

    Args:
        spec: A device, or a name that `rnnx.device` takes.

    Example:
        ```python
        import rnnx

        with rnnx.use("numpy"):
            assert rnnx.zeros(3).device.backend == "numpy"
        ```
    """
    return Scope(_chosen.get, _chosen.set, lambda: device(spec))


def _unpickled(spec: str, name: str) -> Device:
    """The same device if this machine has it, and otherwise the default one."""
    with contextlib.suppress(DeviceError):
        for found in filter(None, (_chosen.get(), _resolve(spec))):
            if (found._spec, found.name) == (spec, name):
                return found
    return device()


Device._unpickle = _unpickled


def synchronize() -> None:
    """Wait until the default device has finished all its work.

    Example:
        ```python
        import rnnx

        y = rnnx.randn(64, 64) @ rnnx.randn(64, 64)
        rnnx.synchronize()  # as before reading a clock
        ```
    """
    chosen = device()
    chosen.synchronize()
    chosen.raise_fault()
