"""The CUDA backend: finding a card that works."""

from __future__ import annotations

import functools

from rnnx.backends.cuda import driver
from rnnx.backends.cuda.device import CudaDevice
from rnnx.backends.cuda.settings import switch
from rnnx.backends.device import Device, Listing, first_working
from rnnx.backends.errors import DeviceError, SettingError
from rnnx.backends.runtime import placement


@functools.cache
def _open(number: int) -> CudaDevice | str:
    """The card once it has run a kernel, or why it could not."""
    try:
        return CudaDevice(number, cudnn=switch("RNNX_CUDNN", True), tf32=switch("RNNX_CUDNN_TF32", False))
    except SettingError:
        raise
    except DeviceError as error:
        return f"cuda:{number} ({driver.cards()[number]}) is listed but does not work: {error}"


def select(choice: str) -> Device:
    cards = driver.cards()
    numbers = [
        i for i, name in enumerate(cards) if (i == int(choice) if choice.isdecimal() else choice in name.lower())
    ]
    found = ", ".join(f"cuda:{i} ({name})" for i, name in enumerate(cards))
    absent = f"No CUDA card matches {choice!r}. Found: {found}. CUDA_VISIBLE_DEVICES may hide others."
    return first_working(map(_open, placement.in_turn(numbers)), [absent])


def automatic() -> Device:
    driver.require_driver()  # before CuPy, which takes a while to import
    return select("")


def listings() -> list[Listing]:
    try:
        driver.require_driver()
        cards = driver.cards()
    except DeviceError as error:
        return [Listing("cuda", "unavailable", None, [str(error)])]
    return [Listing.of(f"cuda:{number}", name, _open(number)) for number, name in enumerate(cards)]
