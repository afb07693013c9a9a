import sys
from importlib import metadata

import pytest

import rnnx
from rnnx.backends.opencl import hardware
from tests.helpers import python
from tests.targets import found

PRINT_DEFAULT = "import rnnx; print(rnnx.device().backend, (rnnx.ones(2) + 1).sum().item())"
NO_DRIVERS = "from rnnx.backends.opencl import drivers; drivers.platforms = list; "
BREAK_FIRST = """
from rnnx.backends.opencl.device import OpenCLDevice
build = OpenCLDevice.build
OpenCLDevice.build = lambda self, name, text, *rest: build(self, name, text + "}" * (self._spec == "opencl:0"), *rest)
"""
CPUS_AS_GPUS = """
import pyopencl
pyopencl.Device.type = pyopencl.device_type.GPU
"""
FORK_AFTER_AUTO = """
import sys, rnnx
from tests.forks import in_a_child

print(rnnx.device().backend, "pyopencl" in sys.modules, end=" ", flush=True)
in_a_child(lambda: rnnx.ones(3).numpy())
in_a_child(lambda: rnnx.ones(3, device="opencl:pocl").numpy())
"""

without_a_gpu = pytest.mark.skipif(any(target.gpu for target in found().values()), reason="auto takes the GPU")


def test_use_changes_the_default_for_a_block(device):
    with rnnx.use("numpy") as inner:
        assert rnnx.zeros(1).device is inner is rnnx.device("NumPy")
    assert rnnx.zeros(1).device is device and rnnx.device(device._spec) in rnnx.devices()


def test_an_opencl_device_goes_by_number_or_by_name(opencl):
    assert rnnx.device("opencl") is rnnx.device(opencl._spec) is rnnx.device(f"opencl:{opencl.name.upper()}") is opencl


@pytest.mark.parametrize("spec", ["metal", "opencl:99", "opencl:no such card", "numpy:1", "cpu:1", "auto:1", 3])
def test_a_device_that_does_not_exist_is_never_replaced(spec):
    with pytest.raises(rnnx.DeviceError, match=str(spec).split(":")[-1]):
        rnnx.device(spec)


@pytest.mark.slow(keep=1)
@without_a_gpu
@pytest.mark.on("cpu")
@pytest.mark.parametrize("first", ["", "import pyopencl; "], ids=["drivers unloaded", "drivers asked"])
def test_auto_takes_cpu_before_a_driver_on_the_same_processor(device, opencl, first):
    shares = "; import numpy; a = numpy.zeros(3, 'f'); t = rnnx.from_dlpack(a); a += 1; print(t.sum().item())"
    result = python("-c", first + PRINT_DEFAULT + shares, RNNX_BACKEND=None)
    assert (result.stdout, result.stderr) == ("cpu 4.0\n3.0\n", "")


@pytest.mark.slow
@without_a_gpu
def test_auto_takes_an_opencl_gpu_before_cpu(opencl):
    result = python("-c", CPUS_AS_GPUS + PRINT_DEFAULT, RNNX_BACKEND=None)
    assert result.stdout == "opencl 4.0\n", result.stderr


@pytest.mark.slow(keep=1)
@without_a_gpu
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'unclosed"])
def test_auto_takes_a_driver_on_the_processor_where_no_compiler_works(opencl, compiler):
    result = python("-c", PRINT_DEFAULT, RNNX_BACKEND=None, CC=compiler)
    assert (result.stdout, result.stderr) == ("opencl 4.0\n", "")


@pytest.mark.on("opencl:pocl")
def test_without_a_gpu_auto_loads_no_driver_and_children_may_use_any_device(device):
    if python("-c", f"from {hardware.__name__} import *; print(may_have_gpu())").stdout != "False\n":
        pytest.skip("this machine may have a GPU")
    result = python("-W", "ignore", "-c", FORK_AFTER_AUTO, RNNX_BACKEND=None)
    assert result.stdout == "cpu False 7 7 ", result.stderr


@pytest.mark.parametrize(
    "file, asked", [("null", False), ("pocl.icd", False), ("dri/renderD128", True), ("dxg", True), ("mali.icd", True)]
)
def test_drivers_are_asked_where_there_is_a_gpus_node_or_an_unknown_driver(monkeypatch, tmp_path, file, asked):
    (tmp_path / "dri").mkdir()
    (tmp_path / file).touch()
    for name, value in {"_DEVICES": tmp_path, "_VENDORS": tmp_path, "_OTHER_DRIVERS": (), "_is_loaded": bool}.items():
        monkeypatch.setattr(hardware, name, value)
    assert hardware.may_have_gpu() == (asked or sys.platform != "linux")


@pytest.mark.on("cpu")
def test_without_a_driver_auto_takes_cpu_in_silence(device):
    result = python("-c", NO_DRIVERS + PRINT_DEFAULT, RNNX_BACKEND=None)
    assert (result.stdout, result.stderr) == ("cpu 4.0\n", "")


def test_without_a_driver_or_a_compiler_auto_takes_numpy_and_says_how_to_do_better():
    result = python("-c", NO_DRIVERS + PRINT_DEFAULT, RNNX_BACKEND=None, CC="no-such-compiler")
    assert result.stdout == "numpy 4.0\n" and "pocl-opencl-icd" in result.stderr and "ziglang" in result.stderr
    result = python("-c", NO_DRIVERS + PRINT_DEFAULT, RNNX_BACKEND="opencl")
    assert "DeviceError: No OpenCL device" in result.stderr and "pocl-opencl-icd" in result.stderr


@pytest.mark.slow
def test_auto_passes_over_a_device_that_fails_its_builds(opencl):
    code = CPUS_AS_GPUS + BREAK_FIRST + "import rnnx; print(rnnx.device()); rnnx.device('opencl:0')"
    result = python("-c", code, RNNX_BACKEND="auto")
    assert result.stdout.startswith(("opencl:1", "cpu", "numpy"))
    assert "is listed but does not work" in result.stderr and "log" in result.stderr


def test_the_intel_extra_is_found_with_the_systems_drivers_hidden(tmp_path):
    if not list(metadata.distributions(name="intel-opencl-rt")):
        pytest.skip("the intel extra is not installed")
    result = python("-c", PRINT_DEFAULT, RNNX_BACKEND="opencl", OCL_ICD_VENDORS=tmp_path)
    assert result.stdout == "opencl 4.0\n", result.stderr
