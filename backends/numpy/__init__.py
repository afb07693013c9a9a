"""The NumPy backend, which runs anywhere."""

from rnnx.backends.device import Device, Listing
from rnnx.backends.errors import DeviceError
from rnnx.backends.numpy.device import NumpyDevice

_DEVICE = NumpyDevice()


def select(choice: str) -> Device:
    if choice != "0" and choice not in _DEVICE.name.lower():
        raise DeviceError(f"The numpy backend has one device, but 'numpy:{choice}' was asked for. Use 'numpy'.")
    return _DEVICE


def listings() -> list[Listing]:
    return [Listing.of("numpy", _DEVICE.name, _DEVICE)]
