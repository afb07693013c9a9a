"""Each way in which the CUDA backend can fail to start. None needs CuPy."""

import sys
from types import SimpleNamespace

import pytest

import rnnx
from rnnx.backends import cuda
from rnnx.backends.cuda import driver


def runtime(outcome):
    def count():
        if isinstance(outcome, str):
            raise RuntimeError(outcome)
        return outcome

    found = SimpleNamespace(getDeviceCount=count, getDeviceProperties=lambda number: {"name": b"Card"})
    return SimpleNamespace(cuda=SimpleNamespace(runtime=found))


@pytest.mark.parametrize(
    "cupy, version, choice, message",
    [
        (None, 12040, "", r"needs CuPy.*\[cuda12\]"),
        (None, 0, "", r"needs CuPy.*\[cuda13\].*No NVIDIA driver"),
        (runtime("cudaErrorInsufficientDriver"), 0, "", "No NVIDIA driver.*install its driver"),
        (runtime("cudaErrorInsufficientDriver"), 12040, "", r"too old.*CUDA 12\.4.*Update"),
        (runtime("cudaErrorNoDevice"), 13000, "", "shows no card.*CUDA_VISIBLE_DEVICES"),
        (runtime(1), 13000, "3", r"No CUDA card matches '3'. Found: cuda:0 \(Card\)"),
    ],
)
def test_the_cause_and_the_cure(monkeypatch, cupy, version, choice, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(driver, "version", lambda: version)
    for name in ("cupy", "cards"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    with pytest.raises(rnnx.DeviceError, match=message):
        cuda.select(choice)


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv("RNNX_CUDNN", "maybe")
    with pytest.raises(rnnx.DeviceError, match=r"RNNX_CUDNN must be 0 or 1.*'maybe'"):
        cuda._open.__wrapped__(0)
