"""The native backend's compiler, cache, threads and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.cpu import compiler
from rnnx.backends.cpu.launches import NativeKernel
from rnnx.backends.cpu.memory import ALIGNMENT, Pool
from rnnx.backends.ir.expr import COPY
from rnnx.backends.runtime import cache
from tests.helpers import assert_close, environment, normal, python

pytestmark = pytest.mark.on("cpu")
ONES = "import rnnx; print(rnnx.ones(2).numpy())"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def libraries(folder):
    return sorted(folder.rglob("*.so"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "body, cause",
    [
        (None, "No such file"),
        ("echo out of order >&2; exit 4", "out of order"),
        ("exit 0", "no library that loads"),
        ('case "$*" in *-shared*) echo no linker >&2; exit 1;; esac; exec {working} "$@"', "no linker"),
    ],
    ids=["missing", "failing", "silent", "without a linker"],
)
def test_a_broken_compiler_is_named_with_the_cause_and_the_cure(device, tmp_path, body, cause):
    broken = tmp_path / "cc"
    if body:
        script(broken, body.format(working=device.compiler))
    message = python("-c", ONES, RNNX_BACKEND="cpu", CC=broken).stderr.partition("DeviceError: ")[2]
    assert str(broken) in message and cause in message and "pip install ziglang" in message


def test_compilers_are_tried_in_order_and_cc_is_never_replaced(monkeypatch, tmp_path):
    (tmp_path / "ziglang").mkdir()
    (tmp_path / "ziglang" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(script(tmp_path / "clang", "").parent))
    monkeypatch.delenv("CC", raising=False)
    assert compiler.candidates() == [[str(tmp_path / "clang")], [str(tmp_path / "ziglang" / "zig"), "cc"]]
    monkeypatch.setenv("CC", "ccache 'my gcc'")
    assert compiler.candidates() == [["ccache", "my gcc"]]


def test_a_broken_compiler_on_the_path_is_passed_over(device, tmp_path):
    script(tmp_path / "cc", "exit 1")
    result = python("-c", ONES, RNNX_BACKEND="cpu", CC=None, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert result.stdout == "[1. 1.]\n", result.stderr


@pytest.mark.slow
def test_processes_that_start_together_fill_one_cache_and_a_damaged_library_is_rebuilt(device, tmp_path):
    variables = {"RNNX_BACKEND": "cpu", "RNNX_CACHE_DIR": tmp_path}
    command = [sys.executable, "-c", ONES]
    racers = [subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE) for _ in range(2)]
    assert [racer.communicate()[0] for racer in racers] == [b"[1. 1.]\n"] * 2

    def files():
        return [(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in libraries(tmp_path)]

    before = files()
    assert python("-c", ONES, **variables).stdout == "[1. 1.]\n" and files() == before
    for number, path in enumerate(libraries(tmp_path)):
        whole = path.read_bytes()
        path.write_bytes(whole[:2000] if number % 2 else whole[:1000] + bytes(len(whole) - 1000))
    result = python("-c", ONES, **variables)
    assert result.stdout == "[1. 1.]\n" and len(before) >= 2, result.stderr


def test_the_same_command_on_another_processor_has_its_own_libraries(device, monkeypatch, tmp_path):
    monkeypatch.setenv("RNNX_CACHE_DIR", str(tmp_path))
    command = [str(script(tmp_path / "cc", f'exec {device.compiler} -D"$FEATURE" "$@"'))]
    for feature in ("OLD", "NEW", "OLD"):
        monkeypatch.setenv("FEATURE", feature)
        compiler.Compiler(command).load("answer", "int answer;")
    assert len({path.parent for path in libraries(tmp_path)}) == 2


@pytest.mark.parametrize("opened", ["its folder", "the one above"])
def test_no_library_is_kept_or_loaded_where_others_can_write(monkeypatch, tmp_path, opened):
    monkeypatch.setenv("RNNX_CACHE_DIR", str(tmp_path))
    folder = cache.private_folder("libraries", "a key")
    assert folder.parent.stat().st_mode & 0o777 == 0o700
    (tmp_path if opened == "the one above" else folder.parent).chmod(0o777)
    assert cache.private_folder("libraries", "a key") is None


def test_it_needs_no_home_folder_and_leaves_nothing_behind(device, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "scratch").mkdir()
    homeless = {"HOME": tmp_path / "file", "XDG_CACHE_HOME": None, "RNNX_CACHE_DIR": None}
    result = python("-c", ONES, RNNX_BACKEND="cpu", **homeless, TMPDIR=tmp_path / "scratch")
    assert result.stdout == "[1. 1.]\n" and not any((tmp_path / "scratch").iterdir()), result.stderr


def test_the_cache_works_without_platformdirs(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    monkeypatch.delenv("RNNX_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.write("verdicts", "a key", b"kept")
    assert cache.read("verdicts", "a key") == b"kept" and (tmp_path / "rnnx" / "verdicts").is_dir()


FORK = """
import os, signal, threading
import numpy as np, rnnx
from rnnx import nn

layer, x = nn.LSTM(8, 256), np.ones((30, 1, 8))
def run():
    with rnnx.no_grad():
        return layer(x)[0].numpy()

def keep_busy():
    while True:
        run()

want = run()
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(30)
        right = np.allclose(run(), want, atol=1e-6)
        threads = len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self") else 2
        layer.weight_hh_l0._array.storage.data.memory[:4] = b"mine"
        raise SystemExit(7 if right and threads >= min(2, rnnx.device().limits.cores) else 1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ", flush=True)
print(bytes(layer.weight_hh_l0._array.storage.data.memory[:4]) != b"mine")
"""


@pytest.mark.slow
def test_a_forked_child_computes_on_threads_and_memory_of_its_own(device):
    result = python("-W", "ignore", "-c", FORK, RNNX_BACKEND="cpu")
    assert result.stdout == "7 7 7 7 7 True\n", result.stderr


def test_python_threads_share_the_workers_and_the_memory(device):
    layer, inputs = nn.LSTM(8, 200), [normal(9, rows, 8) for rows in (1, 2, 7, 30)]

    def run(x):
        with rnnx.use(device), rnnx.no_grad():
            return layer(x)[0].numpy()

    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(run, inputs * 30))
    assert_close(got, list(map(run, inputs)) * 30, 0)


def test_subnormals_are_flushed_on_every_core_but_only_inside_kernels(device):
    tiny = np.full(1 << 20, 1e-30, np.float32)
    for _ in range(20):
        assert not (rnnx.tensor(tiny) * 1e-10).numpy().view(np.int32).any()
    assert (tiny[:9] * np.float32(1e-10)).view(np.int32).all()


def test_one_call_runs_many_launches_in_order(device, monkeypatch):
    arrays = [device.upload(np.full(1 << 16, number, np.float32)) for number in range(4)]
    launches = []
    with monkeypatch.context() as patch:
        patch.setattr(NativeKernel, "__call__", lambda self, *arguments: launches.append(self.encode(*arguments)))
        for source, target in [(1, 0), (2, 1), (0, 2)]:
            device.map(COPY, [arrays[source]], [arrays[target]], arrays[0].dtype)
    device.run(b"".join(launches), len(launches))
    assert [set(device.download(array).tolist()) for array in arrays] == [{1}, {2}, {1}, {3}]


def test_memory_is_aligned_reused_and_bounded():
    pool, rng = Pool(), np.random.default_rng(0)
    freed = pool.allocate(1 << 20).address
    assert pool.allocate((1 << 20) - 5).address == freed
    for size in np.exp(rng.uniform(0, 17, 2000)).astype(int).tolist():
        first, second = pool.allocate(size), pool.allocate(size)
        assert first.address % ALIGNMENT == 0 and size <= len(first.memory) < 1.13 * size + ALIGNMENT
        assert abs(first.address - second.address) >= size
        assert pool.held_bytes < 250 << 20
        del first, second


def test_devices_says_when_cpu_would_be_quicker_than_the_default(device):
    for default, said in (("numpy", True), ("cpu", False)):
        code = "from rnnx.backends import registry; registry.BACKENDS = ('cpu', 'numpy'); "
        code += "from rnnx._cli.main import main; main(['devices'])"
        assert ("RNNX_BACKEND=cpu" in python("-c", code, RNNX_BACKEND=default).stdout) == said
