"""The GPU schedule within the limits of small and old devices."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from rnnx.backends.codegen import launch
from tests import workload
from tests.helpers import assert_close, gradients, need, normal
from tests.targets import CUDA_ALONE, GPU_SCHEDULE, SOFTWARE_GPUS, reopened, with_limits

EVERY_GPU = pytest.mark.on(*SOFTWARE_GPUS, GPU_SCHEDULE, CUDA_ALONE)


@pytest.mark.on(*SOFTWARE_GPUS)
def test_the_cap_on_loops_is_found(device):
    assert device.limits.loops_are_capped
    with pytest.raises(rnnx.DeviceError, match="cuts long loops short"):
        reopened(device, schedule="cpu")


@EVERY_GPU
def test_a_sum_of_a_million_elements(device):
    values = normal(1_000_000) + 1
    x, scale = rnnx.tensor(values, requires_grad=True), rnnx.tensor(2.0, requires_grad=True)
    total, exact = (x * scale).sum(), values.sum(dtype=float)
    total.backward()
    assert_close([total, x.grad, scale.grad], [2 * exact, np.full(len(values), 2.0), exact], 1e-6)


@EVERY_GPU
def test_a_matmul_with_an_inner_size_of_100_000(device):
    results = []
    for library in (rnnx, torch):
        a, b = (library.tensor(normal(*shape), requires_grad=True) for shape in [(3, 100_000), (100_000, 2)])
        results.append([result := a @ b, gradients(result, [a, b])])
    assert_close(*results)


@EVERY_GPU
@pytest.mark.parametrize(
    "kind, steps, hidden", [("LSTM", 5000, 5), ("GRU", 5000, 2), ("RNN", 5000, 30), ("LSTM", 2, 1100)]
)
def test_long_sequences_and_wide_cells(device, kind, steps, hidden):
    ours, theirs = getattr(nn, kind)(2, hidden), getattr(torch.nn, kind)(2, hidden)
    ours.load_state_dict(theirs.state_dict())
    results = []
    for library, model in ((rnnx, ours), (torch, theirs)):
        x = library.tensor(normal(steps, 2, 2), requires_grad=True)
        results.append([outputs := model(x), gradients(outputs, [x, *model.parameters()])])
    assert_close(*results)


@pytest.mark.on(GPU_SCHEDULE)
def test_small_work_groups_and_little_local_memory(device, monkeypatch):
    small = with_limits(device, group_size=64, local_bytes=4096)
    build = small.build

    def checked(name, text, types, group):
        assert group <= 64
        return build(name, text, types, group)

    monkeypatch.setattr(small, "build", checked)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 1)
    results = []
    for target in (small, "numpy"):
        with rnnx.use(target):
            rnnx.manual_seed(0)
            layer = nn.GRU(40, 37)
            results.append([outputs := layer(normal(3, 21, 40)), gradients(outputs, list(layer.parameters()))])
    assert_close(*results)


@pytest.mark.on("opencl:clover")
def test_only_opencl_1_1_calls_are_made(device, monkeypatch):
    for name in ("enqueue_fill_buffer", "enqueue_marker", "enqueue_barrier", "enqueue_migrate_mem_objects"):
        monkeypatch.setattr(device._cl, name, None)
    monkeypatch.setattr(device._cl._cl, "_enqueue_fill_buffer", None)
    assert rnnx.ones(37).sum().item() == 37 and not rnnx.zeros(37).numpy().any()
    assert np.isfinite(workload.train(layer_norm=False)[0])


@pytest.mark.on(GPU_SCHEDULE)
def test_every_candidate_for_a_large_matmul_is_right(device):
    need("clblast", device.blas())
    a, b, bias = normal(1, 70, 130), normal(1, 45, 130), normal(45)
    candidates = device.schedule._matmul.candidates()
    assert "CLBlast" in candidates
    for candidate in candidates.values():
        got = candidate(device.upload(a), device.upload(b).mT, device.upload(bias))
        assert_close(device.download(got), a @ b.swapaxes(1, 2) + bias, 1e-5)
