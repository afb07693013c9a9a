"""A test that takes the `device` fixture runs once on each device that is found, as the default device.

`@pytest.mark.core` adds those that are slow to build for, such as Mesa's.
`@pytest.mark.on(...)` names the only devices for a test.
`@pytest.mark.slow` keeps a test out of the quick suite, which is `make test` or `pytest --quick`. See quick.py.
RNNX_TEST_ALL=1 adds the tests marked `exhaustive`, and gives PoCL the whole suite even where `cpu` runs it.
RNNX_TEST_REQUIRE lists devices and tools, separated by commas, whose absence is a failure rather than a skip.
RNNX_TEST_DOUBLE=1 puts a test double of CuPy and cuDNN under the CUDA backend, and adds the tests marked `double`.
"""

import os
from pathlib import Path

import pytest

os.environ.setdefault("RNNX_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ.setdefault("RNNX_TUNE", "0")  # the tuner has tests of its own; elsewhere its builds would only take time
os.environ["RNNX_BACKEND"] = "numpy"
# NumPy's and PyTorch's threads spin while they wait for each other, which beside other workers takes most of the time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # PyTorch keeps its threads, since `fuse` computes on them

import rnnx
from rnnx._compiler.passes import pipeline
from tests import quick
from tests.helpers import REQUIRED
from tests.targets import DOUBLE, EXHAUSTIVE, KNOWN, found


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the quick suite, unless a path, -k or -m chooses tests")


def is_quick(config):
    option = config.option
    return option.quick and not (EXHAUSTIVE or option.file_or_dir or option.keyword or option.markexpr)


def pytest_configure(config):
    pipeline.verifies = True
    if DOUBLE:
        from rnnx.backends import cuda
        from tests.backends.cuda import doubles

        doubles.install()
        assert "cuda" in found(), cuda.listings()
    if missing := [name for name in KNOWN if name in REQUIRED and name not in found()]:
        raise pytest.UsageError(f"RNNX_TEST_REQUIRE names {', '.join(missing)}. `rnnx devices` says what is amiss.")


def pytest_collection_modifyitems(config, items):
    arguments = (argument.partition("::") for argument in config.args)
    named = {(Path(os.path.abspath(path)), name) for path, _, name in arguments}

    def applies(item):
        if item.get_closest_marker("double") and not DOUBLE:
            return False
        if (item.path, item.name) in named:
            return True
        if item.get_closest_marker("exhaustive") and not (EXHAUSTIVE or (item.path, item.originalname) in named):
            return False
        name = item.callspec.params.get("device_target") if hasattr(item, "callspec") else None
        if name not in found():
            return name is None
        return not found()[name].core_only or any(map(item.get_closest_marker, ("core", "on")))

    selected = list(filter(applies, items))
    if is_quick(config):
        selected = quick.select(selected)
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


def pytest_terminal_summary(config, terminalreporter):
    terminalreporter.write_line(f"found: {', '.join(found())}")
    terminalreporter.write_line(f"not found: {', '.join(name for name in KNOWN if name not in found()) or 'nothing'}")
    if is_quick(config):
        terminalreporter.write_line("left out: slow tests and the other drivers, which `make test QUICK=no` adds")
    elif not EXHAUSTIVE:
        terminalreporter.write_line("left out: any exhaustive tests not named by id, which `make test-all` adds")


def pytest_generate_tests(metafunc):
    if "device_target" not in metafunc.fixturenames:
        return
    only = metafunc.definition.get_closest_marker("on")
    names = [
        # A device's tests stay in one process, so that no kernel is built twice.
        pytest.param(name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.gpu] * target.gpu])
        for name, target in found().items()
        if not only or name in only.args
    ]
    metafunc.parametrize("device_target", names, indirect=True)


@pytest.fixture
def device_target(request):
    return found()[request.param]


@pytest.fixture
def device(device_target):
    with rnnx.use(device_target.device) as chosen:
        yield chosen


@pytest.fixture
def float64(device):
    if not device._has_float64:
        pytest.skip(f"{device} has no float64")
    return "float64"


@pytest.fixture
def opencl():
    """The best OpenCL device, but for Mesa's software ones."""
    devices = [device for device in rnnx.devices() if device.backend == "opencl" and "llvmpipe" not in device.name]
    if not devices:
        pytest.skip("no OpenCL device was found")
    return devices[0]


@pytest.fixture(autouse=True)
def seeded():
    rnnx.manual_seed(0)
