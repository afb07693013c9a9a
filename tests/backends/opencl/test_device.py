"""Memory, the queue and the cache of built programs."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx.backends.runtime.waiting import wait_until
from rnnx.backends.thresholds import gpu as thresholds
from tests.helpers import python
from tests.targets import SOFTWARE_GPUS, reopened

SUM = "import rnnx; print((rnnx.ones(3) * 2).sum().item())"
FROM_CACHE_ONLY = "from rnnx.backends.runtime import cache; cache.write = None; " + SUM


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache_and_mend_a_damaged_one(opencl, tmp_path):
    def run(code):
        result = python("-c", code, RNNX_BACKEND=opencl._spec, RNNX_CACHE_DIR=tmp_path)
        assert result.stdout == "6.0\n", result.stderr

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, [SUM] * 2))
    run(FROM_CACHE_ONLY)
    for entry in tmp_path.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    run(SUM)
    run(FROM_CACHE_ONLY)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(opencl, tmp_path):
    (tmp_path / "file").touch()
    result = python("-c", SUM, RNNX_BACKEND=opencl._spec, RNNX_CACHE_DIR=tmp_path / "file" / "cache")
    assert result.stdout == "6.0\n", result.stderr


def test_freed_memory_is_used_again(opencl):
    first = rnnx.ones(1000, device=opencl)._array.storage.data.int_ptr
    assert rnnx.ones(1000, device=opencl)._array.storage.data.int_ptr == first


def test_the_queue_has_a_bounded_depth(opencl):
    x = rnnx.zeros(1, device=opencl)
    for _ in range(3 * thresholds.OPENCL_QUEUE_DEPTH):
        x = x + 1
        assert len(opencl._commands) < thresholds.OPENCL_QUEUE_DEPTH
    assert x.item() == 3 * thresholds.OPENCL_QUEUE_DEPTH


@pytest.mark.on(*SOFTWARE_GPUS)
def test_mesa_starts_on_a_launch_before_anything_waits_for_it(device):
    rnnx.ones(3)
    event = device._commands._events[-1]
    assert wait_until(lambda: event.command_execution_status == 0, timeout=20)


def test_threads_may_share_a_device(opencl):
    def count(step):
        x = rnnx.zeros(5, device=opencl)
        for _ in range(300):
            x = x + step
        return x.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == [0, 1500, 3000, 4500]


@pytest.mark.core
def test_an_array_too_large_is_refused_with_its_size_and_the_limit(device):
    if device.backend == "numpy":
        assert rnnx.ones(1).expand(2**31)[-1].item() == 1
        return
    most = device.limits.allocation_bytes
    for action, size in [
        (lambda: rnnx.zeros(2**31), 2**31),
        (lambda: rnnx.ones(1).expand(2**16, 2**16).sum(), 2**32),
        (lambda: rnnx.tensor(np.broadcast_to(0, most // 8 + 1)), most // 8 + 1),
    ]:
        with pytest.raises(rnnx.DeviceError, match=f"{most:,} bytes.*{size:,} elements"):
            action()


def test_float64_is_refused_by_name_where_it_is_missing(opencl, monkeypatch):
    monkeypatch.setattr(opencl, "_has_float64", False)
    with pytest.raises(rnnx.DeviceError, match="has no float64"):
        rnnx.ones(2, device=opencl).to(dtype="float64")


@pytest.mark.slow
def test_memory_is_flat_over_updates_of_changing_shapes_and_inference_keeps_nothing(opencl):
    device, rng, held = reopened(opencl), np.random.default_rng(0), []
    with rnnx.use(device):
        layer = nn.LSTM(8, 64)
        sgd = optim.SGD(layer.parameters())
        for _ in range(600):
            steps, batch = rng.integers(1, 40, 2)
            sgd.zero_grad()
            layer(np.ones((steps, batch, 8)), lengths=rng.integers(0, steps + 1, batch))[0].sum().backward()
            sgd.step()
            held.append(device._pool.active_bytes)
        assert max(held[300:]) <= 1.1 * max(held[:300]) and device._pool.managed_bytes < 64 << 20
        with rnnx.no_grad():
            y = layer(np.ones((500, 40, 8)))[0]
        assert device._pool.active_bytes - held[-1] < 1.2 * 4 * math.prod(y.shape)


@pytest.mark.on("opencl:pocl", "opencl:clover", "opencl:rusticl")
def test_synchronize_waits_for_work_that_was_already_flushed(device):
    x = rnnx.ones(2_000_000)
    rnnx.synchronize()
    x.copy_(x)
    last = device._commands._events[-1]
    rnnx.synchronize()
    assert last.command_execution_status == 0
