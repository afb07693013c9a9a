"""A test that takes the `device` fixture runs once on each device that is found, as the default device.

RNNX_TEST_REQUIRE lists devices, separated by commas, whose absence is a failure.
"""

import functools
import os
import warnings
from pathlib import Path

import pytest

os.environ.setdefault("RNNX_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ["RNNX_BACKEND"] = "numpy"

import rnnx

KNOWN = ("numpy", "opencl:pocl", "opencl:intel")


def label(device):
    for spec in KNOWN:
        try:
            if rnnx.device(spec) is device:
                return spec
        except rnnx.DeviceError:
            continue
    return device._spec


@functools.cache
def found():
    return {label(device): device for device in reversed(rnnx.devices())}


def pytest_configure(config):
    for spec in filter(None, os.environ.get("RNNX_TEST_REQUIRE", "").split(",")):
        try:
            rnnx.device(spec)
        except rnnx.DeviceError as error:
            raise pytest.UsageError(f"RNNX_TEST_REQUIRE names {spec}: {error}") from None


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"tested on: {', '.join(found())}")
    terminalreporter.write_line(f"not found: {', '.join(s for s in KNOWN if s not in found()) or 'nothing'}")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", list(found()), indirect=True)


@pytest.fixture
def device(request):
    with rnnx.use(found()[request.param]) as chosen:
        yield chosen


@pytest.fixture
def float64(device):
    if not device._has_float64:
        pytest.skip(f"{device} has no float64")
    return "float64"


@pytest.fixture
def opencl():
    """The OpenCL device that `auto` would take."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = rnnx.device("auto")
    if chosen.backend != "opencl":
        pytest.skip("no OpenCL device was found")
    return chosen


@pytest.fixture(autouse=True)
def seeded():
    rnnx.manual_seed(0)
