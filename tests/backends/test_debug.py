"""What RNNX_DEBUG reports of kernels. It is read once, so most of these run a new process."""

import re

import pytest

from rnnx.backends import debug
from rnnx.backends.runtime import tuner
from tests.helpers import python
from tests.targets import DOUBLE

ON_THE_DOUBLE = "from tests.backends.cuda import doubles; doubles.install()\n"
TANH = "import rnnx; print(rnnx.ones(3).tanh().numpy())"
# A training step that comes to run from command buffers, and then a captured function that comes to be replayed.
CALLS = """
import sys, rnnx
rnnx.manual_seed(0)
layer, x = rnnx.nn.GRU(3, 4), rnnx.randn(5, 2, 3)
def train():
    layer.zero_grad()
    layer(x)[0].sum().backward()
    return layer.weight_hh_l0.grad
for call in (train, rnnx.capture(lambda: layer(x)[0].detach().tanh())):
    for _ in range(5):
        print("CALL", file=sys.stderr)
        print(call().numpy().tobytes().hex())
"""


def run(device, code, topics, **variables):
    start = ON_THE_DOUBLE * (device.backend == "cuda" and DOUBLE)
    result = python("-c", start + code, RNNX_BACKEND=device._spec, RNNX_DEBUG=topics, **variables)
    assert result.returncode == 0, result.stderr
    return result


def timed_names(text):
    return re.findall(r"^\[rnnx time\] (.+?)(?: #\d+)?: \d+\.\d us$", text, re.MULTILINE)


def test_an_unknown_topic_is_refused_by_name():
    result = python("-c", TANH, RNNX_DEBUG="time,kernels")
    assert "graph, plan, source, cache, time; got kernels" in result.stderr


def test_a_launch_is_not_wrapped_while_time_is_off(monkeypatch):
    monkeypatch.setattr(debug, "topics", frozenset(debug.TOPICS) - {"time"})
    assert debug.timed("a kernel", print, print) is print


@pytest.mark.slow
@pytest.mark.on("cpu", "opencl:pocl")
def test_source_is_printed_whether_a_kernel_is_built_or_loaded(device, tmp_path):
    def reports():
        return run(device, TANH, "source, CACHE", RNNX_CACHE_DIR=tmp_path).stderr

    def events(text):
        return re.findall(r"^\[rnnx cache\] (\w+) map for (.*)", text, re.MULTILINE)

    cold, warm = reports(), reports()
    for text in (cold, warm):
        assert re.search(r"^\[rnnx source\] map #\d+ on .*\n#define REAL float\n", text, re.MULTILINE)
        assert "rx_tanh(v0)" in text and "$" not in text
    assert {verb for verb, _ in events(cold)} == {"built"} and "has no build of this source" in events(cold)[0][1]
    assert [verb for verb, _ in events(warm)] == ["loaded"] * len(events(cold))

    for entry in (*tmp_path.glob("programs/*"), *tmp_path.rglob("*.so")):
        entry.write_bytes(b"not a program")
    assert ["is damaged" in rest for _, rest in events(reports())] == [True] * len(events(cold))


@pytest.mark.on("cuda")
def test_cuda_reports_its_source_and_whose_cache_it_is(device):
    text = run(device, TANH, "source,cache").stderr
    assert "rx_tanh(v0)" in text and re.search(r"\[rnnx cache\] got map for cuda:.* from CuPy", text)


@pytest.mark.slow
@pytest.mark.on("numpy", "cpu", "opencl:pocl", "cuda")
def test_every_call_is_timed_and_gives_the_same_bits(device):
    plain, timed = run(device, CALLS, None), run(device, CALLS, "time")
    assert timed.stdout == plain.stdout and "[rnnx" not in plain.stderr
    loop = {"numpy": "run_loop", "cuda": "cuDNN RNNForward"}.get(device.backend, "cpu_loop")
    calls = [timed_names(text) for text in timed.stderr.split("CALL\n")[1:]]
    assert len(calls) == 10 and all(loop in names and "map" in names for names in calls)


def test_the_autotuners_launches_are_not_timed(monkeypatch, tmp_path, capsys):
    class Device:
        identity = "a device"

        def synchronize(self):
            pass

    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setenv("RNNX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "outcomes", [])
    monkeypatch.setattr(debug, "topics", frozenset({"time", "cache"}))
    kernel = debug.timed("a kernel", list, Device().synchronize)
    problem = tuner.Problem("a test", "", {"a": kernel, "b": kernel}, "a", lambda k: k(), lambda k: k)
    for how in ("by timing the candidates", "as the cache records"):
        tuner.choose(Device(), problem)()
        text = capsys.readouterr().err
        assert timed_names(text) == ["a kernel"] and f"for a test, {how}" in text
