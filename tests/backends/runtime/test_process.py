"""A fork, Ctrl-C, a limit on memory, a home that cannot be written, and a terminal."""

import io
import shutil
import signal
import subprocess
import sys
import time

import pytest

from rnnx.backends.runtime import waiting
from tests.helpers import environment, need, python
from tests.targets import SOFTWARE_GPUS

DRIVERS = ("opencl:pocl", "opencl:intel", *SOFTWARE_GPUS)
SUM = "import rnnx; print((rnnx.ones(3) * 2).sum().item())"

FORK = """
import numpy as np, rnnx
from rnnx.backends.opencl import drivers
from tests.forks import in_a_child

in_a_child(lambda: rnnx.ones(3).numpy())
drivers.platforms()
in_a_child(lambda: rnnx.ones(3))
x = rnnx.ones(1 << 20)
for _ in range(20):
    x = x + rnnx.tensor(1.0)
in_a_child(lambda: None)
for action in (x.numpy, x.exp, rnnx.synchronize, lambda: x.copy_(x), lambda: rnnx.tensor(np.ones(1 << 20))):
    in_a_child(action)
in_a_child(lambda: rnnx.device("opencl:0").synchronize())
print(x[0].item())
"""


@pytest.mark.on(*DRIVERS)
def test_a_forked_child_is_told_to_spawn_or_exits_with_its_status(device):
    result = python("-W", "ignore", "-c", FORK, RNNX_BACKEND=device._spec)
    assert result.stdout == "7 3 7 3 3 3 3 3 3 21.0\n", result.stderr


# Stands in front of the driver, in which a release hangs only if the fork caught a thread with a lock in hand.
WATCH = """
#include <stdio.h>
#include <unistd.h>
static pid_t parent;
__attribute__((constructor)) static void start(void) { parent = getpid(); }
#define WATCH(kind) int clRelease##kind(void *_) { if (getpid() != parent) dprintf(1, #kind " "); return 0; }
WATCH(MemObject) WATCH(Kernel) WATCH(Program) WATCH(Event) WATCH(CommandQueue) WATCH(Context) WATCH(Device)
"""
RELEASES = """
import gc, pyopencl, rnnx
from tests.forks import in_a_child

device = rnnx.device()
held = [rnnx.ones(1000).exp(), device.build("f", "kernel void f() {}", [], 1)]
device.limits = device.limits._replace(allocation_bytes=4100)
held.append(rnnx.ones(1000))  # too near the limit for the pool
foreign = [pyopencl.Buffer(device._context, pyopencl.mem_flags.READ_WRITE, 4)]
in_a_child(foreign.clear)
foreign.clear()
in_a_child(lambda: None)
in_a_child(lambda: (held.clear(), gc.collect()))
"""


@pytest.mark.on(*DRIVERS)
def test_a_forked_child_releases_nothing_to_the_driver(device, tmp_path):
    need("cpu", sys.platform == "linux" and shutil.which("cc"))
    watch = tmp_path / "watch.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", watch, "-x", "c", "-"], input=WATCH, text=True, check=True)
    result = python("-W", "ignore", "-c", RELEASES, RNNX_BACKEND=device._spec, LD_PRELOAD=watch)
    assert result.stdout == "MemObject 7 7 7 ", result.stderr


INTERRUPTED = """
import sys
import numpy as np, rnnx
from rnnx import nn

a, layer = rnnx.ones(2500, 2500), nn.GRU(1, 1024)
with rnnx.no_grad():
    (a[:9] @ a.tanh() + layer(np.ones((2, 16, 1)))[0].sum()).numpy()
    try:
        print("working", flush=True)
        {work}
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.exit(130)
"""
MATMULS = "[(a @ a).shape for _ in range(100)]; "


@pytest.mark.slow
@pytest.mark.on("cpu", "opencl:pocl")
@pytest.mark.parametrize(
    "work",
    [
        "layer(np.ones((12_000, 16, 1)))[0].numpy()",
        pytest.param(MATMULS + "rnnx.synchronize()", marks=pytest.mark.exhaustive),
        pytest.param(MATMULS + "rnnx.tensor(np.ones(1 << 20))", marks=pytest.mark.exhaustive),
        "while True: a @ a",
        "while True: a.tanh()",
    ],
    ids=["a read", "synchronize", "a large upload", "a full queue", "work of no known cost"],
)
def test_ctrl_c_ends_a_wait_and_then_the_process(device, work):
    command, variables = [sys.executable, "-c", INTERRUPTED.format(work=work)], environment(RNNX_BACKEND=device._spec)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "working\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert (process.wait(timeout=10), process.stdout.read()) == (130, "interrupted\n")
        finally:
            process.kill()


LIMITED = """
import resource, rnnx
rnnx.ones(3).numpy()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
for action in (lambda: rnnx.ones(200_000_000), lambda: rnnx.ones(15_000, 1) @ rnnx.ones(1, 15_000)):
    try:
        action()[-1].numpy()
    except rnnx.DeviceError as error:
        print("smaller batch" in str(error), end=" ")
print(rnnx.ones(3).numpy().sum())
"""


@pytest.mark.on("numpy", "cpu", *DRIVERS)
def test_running_out_of_memory_is_an_error_that_leaves_the_device_usable(device):
    result = python("-c", LIMITED, RNNX_BACKEND=device._spec)
    assert result.stdout == "True True 3.0\n", result.stderr


@pytest.mark.on("opencl:pocl")
def test_pocl_needs_no_home_folder_and_a_bad_folder_for_it_is_named(device, tmp_path):
    (tmp_path / "file").touch()
    homeless = {"RNNX_BACKEND": "opencl:pocl", "HOME": tmp_path / "file", "XDG_CACHE_HOME": None}
    (tmp_path / "scratch").mkdir()
    result = python("-c", SUM, **homeless, POCL_CACHE_DIR=None, TMPDIR=tmp_path / "scratch")
    assert result.stdout == "6.0\n" and not any((tmp_path / "scratch").iterdir()), result.stderr
    result = python("-c", SUM, **homeless, POCL_CACHE_DIR=tmp_path / "file" / "pocl")
    assert "Set POCL_CACHE_DIR" in result.stderr


@pytest.mark.parametrize("terminal", [True, False])
def test_builds_that_add_up_are_announced_once_with_progress_and_only_on_a_terminal(monkeypatch, terminal):
    screen, building = io.StringIO(), waiting._BuildNotice().around
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(waiting, "_NOTICE_SECONDS", 0.2)
    with building("a device"):
        pass
    assert not screen.getvalue()
    for _ in range(8):
        with building("a device"):
            time.sleep(0.05)
    assert screen.getvalue().count("building kernels for a device") == terminal
    if terminal:
        assert "\rKernel 9, " in screen.getvalue()
        assert screen.getvalue().endswith("  \r")  # the line is wiped
    else:
        assert not screen.getvalue()


@pytest.mark.slow
def test_only_a_kernel_that_no_cache_holds_is_announced(opencl, tmp_path):
    eager = "import sys, rnnx.backends.runtime.waiting as w; w._NOTICE_SECONDS = 0; sys.stderr.isatty = lambda: True; "
    code = eager + "import rnnx; rnnx.device()"
    first, second = (python("-c", code, RNNX_BACKEND=opencl._spec, RNNX_CACHE_DIR=tmp_path) for _ in range(2))
    assert "building kernels" in first.stderr and second.stderr == ""
