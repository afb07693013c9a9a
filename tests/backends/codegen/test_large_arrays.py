"""Arrays whose offsets, strides or counts pass 32 bits. All but a few pages of their memory stay untouched."""

import mmap

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen import launch, oversized
from tests import workload
from tests.backends.cuda.test_kernels import card, nvrtc
from tests.helpers import assert_close, flatten, gradients, library, normal
from tests.targets import CLANG, CUDA_ALONE, DOUBLE, GPU_SCHEDULE

SHARING = ("numpy", "cpu", CLANG, *["cuda", CUDA_ALONE] * DOUBLE)  # on the double, the host's memory is the card's
FAR = 2**31 + 64  # elements


def untouched(size):
    """Zeros."""
    try:
        memory = mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    except OSError as error:
        pytest.skip(f"this process may not map {4 * size:,} bytes: {error}")
    return np.frombuffer(memory, np.float32)


def shared(device, host):
    return rnnx.Tensor._wrap(device.borrow(host))


def spread_out(values, axis, stride=FAR):
    """The same values, with `stride` elements between neighbours along `axis`."""
    moved = np.moveaxis(values, axis, 0)
    rows = untouched(len(moved) * abs(stride)).reshape(len(moved), -1)[:: np.sign(stride)]
    view = np.moveaxis(rows[:, : moved[0].size].reshape(moved.shape), 0, axis)
    view[...] = values
    assert view.strides[axis] == 4 * stride
    return view


def ctc(x):
    return nn.ctc_loss(x, np.ones((4, 1), int), [3] * 4, [1] * 4)


OPERATIONS = {
    "pointwise": lambda x: (x * 2 + x[-1]).tanh(),
    "a cast": lambda x: x * (x > 0),
    "reductions": lambda x: [x.sum(), x.sum(0), x[-1].sum(), x[-1].amax(0), x[:, -1].mean(-1), x[..., -1].sum(0)],
    "the largest": lambda x: [x.argmax(), x[-1].argmax(1), x[..., -1].argmax(1), *x[-1].topk(3)],
    "matmuls": lambda x: [x @ x.mT, x.mT @ x, x[-1] @ x[0].T, x[:, -1] @ x[:, 0].T, x[..., -1] @ x[..., 0].T],
    "a broadcast operand": lambda x: x[-1].expand(2, 4, 5) @ x[:2].mT,
    "indices": lambda x: [x[[2, 0, 2]], x[:, -1][rnnx.tensor([2, 1])], x[..., -1][[2]], x[[0, 2], [3, 1]]],
    "joining": lambda x: [rnnx.cat([x, x.flip(0)], 1), rnnx.stack([x[-1], x[0]])],
    "a layer": lambda x: flatten(nn.GRU(5, 5)(x, x[-1:])),
    "masked steps": lambda x: flatten(nn.LSTM(5, 6)(x, lengths=[3, 1, 2, 3])),
    "convolutions": lambda x: [nn.Conv1d(4, 4, 2)(x), nn.Conv1d(4, 4, 2, groups=4)(x)],
    "losses": lambda x: [ctc(x), nn.cross_entropy(x, np.ones((3, 4), int))],
}


def results_and_gradient(operation, x):
    rnnx.manual_seed(0)
    results = flatten(operation(x.requires_grad_()))
    return [*results, *gradients([y for y in results if y.requires_grad], [x])]


@pytest.mark.slow(keep=5)
@pytest.mark.on(*SHARING)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_slice_of_a_huge_array_gives_the_results_of_its_copy(device, name):
    values = normal(3, 4, 5)
    with rnnx.use("numpy"):
        want = results_and_gradient(OPERATIONS[name], rnnx.tensor(values))
    nearly_far = launch.MAX_ELEMENTS // 2 - 64
    for axis, stride in [(0, FAR), (1, FAR), (2, FAR), (0, -FAR), (1, 2**30), (0, nearly_far)]:
        x = shared(device, spread_out(values, axis, stride))
        assert_close(results_and_gradient(OPERATIONS[name], x), want)


@pytest.mark.on(*SHARING)
def test_writes_reach_the_far_end_of_shared_memory(device):
    host = spread_out(normal(3, 200, 200), 0)
    x, source = shared(device, host), normal(3, 200, 200, seed=1)
    x.copy_(rnnx.tensor(source).mT)
    np.testing.assert_array_equal(host, source.swapaxes(1, 2))
    np.testing.assert_array_equal(x.mT.contiguous().numpy(), source)
    device.assign_many([(x[2]._array, x[1]._array)])
    np.testing.assert_array_equal(host[1], source[2].T)


@pytest.mark.on("cpu")
def test_a_captured_function_takes_slices_from_anywhere_in_a_huge_array(device):
    values, layer = normal(5, 4, 8), nn.GRU(8, 3)
    x = shared(device, spread_out(values, 0))
    with rnnx.no_grad():
        captured = rnnx.capture(lambda frames: layer(frames)[0])
        for first in (0, 1, 2, 3, 0):
            want = layer(values[first : first + 2])[0]
            assert_close([captured(x[first : first + 2]), layer(x[first : first + 2])[0]], [want, want])


@pytest.mark.slow
@pytest.mark.on("cpu")
def test_a_slice_of_pytorchs_replay_buffer_goes_into_a_fused_layer_or_from_dlpack(device):
    torch = library("torch")
    torch.manual_seed(0)
    x, cell = torch.from_numpy(untouched(40 * 2**26)).view(40, 2**23, 8)[:, :4].normal_(), torch.nn.GRUCell(8, 5)
    states = [torch.zeros(4, 5)]
    for frame in x.requires_grad_():
        states.append(cell(frame, states[-1]))
    got, want, leaves = rnnx.interop.fuse(cell)(x)[0], torch.stack(states[1:]), [x, *cell.parameters()]
    assert_close([got, *gradients(got, leaves)], [want, *gradients(want, leaves)])
    assert_close(rnnx.from_dlpack(x.detach()).tanh().sum(1), x.tanh().sum(1))


@pytest.mark.on(*SHARING)
def test_an_axis_of_one_element_may_have_any_stride_in_shared_memory(device):
    values = normal(1, 5)
    x = shared(device, np.lib.stride_tricks.as_strided(values, strides=(2**36, 4)))
    assert_close([x @ x.T, x[[0, 0]]], [values @ values.T, values[[0, 0]]])


@pytest.mark.core
def test_a_slices_step_may_have_any_size(device):
    values = normal(4, 5)
    x = rnnx.tensor(values)[1 :: 2**40]
    assert_close([x @ x.T, x[[0, 0]]], [values[1:2] @ values[1:2].T, values[[1, 1]]])


@pytest.mark.core
@pytest.mark.parametrize("size", [launch.MAX_ELEMENTS + 1, 2**31, 2**32 + 3])
def test_sizes_that_no_kernel_can_count_are_refused(device, size):
    if device.backend == "numpy":
        assert rnnx.arange(3).expand(size, 3)[[size - 1]].tolist() == [[0, 1, 2]]
        return
    tall = rnnx.ones(1, 1).expand(size, 1)
    for action in (lambda: tall.T @ tall, lambda: tall[[size - 1]], lambda: tall[rnnx.tensor([size - 2]) + 1]):
        with pytest.raises(rnnx.DeviceError, match=f"at most {launch.MAX_ELEMENTS:,}.*{size:,}"):
            action()


@pytest.mark.on("cpu")
def test_an_argument_that_does_not_fit_a_kernels_int_never_wraps(device):
    kernel = device.compile("keep", "KERNEL keep(const int number, GLOBAL real *y) { *y = number; }", np.dtype("f"))
    y = device.empty((1,), np.dtype("f"))
    kernel(1, -7, y.storage.data)
    assert device.download(y) == -7
    with pytest.raises(rnnx.DeviceError, match=f"{2**32 + 5:,}"):
        kernel(1, 2**32 + 5, y.storage.data)


@pytest.mark.on("cpu", "opencl:pocl", GPU_SCHEDULE, "opencl:rusticl", CUDA_ALONE)
def test_the_largest_values_are_the_same_with_indices_of_64_bits(device, monkeypatch):
    monkeypatch.setattr(launch, "MAX_ELEMENTS", 0)
    values = normal(3, 700)
    for k in (1, 20):
        assert rnnx.tensor(values).topk(k)[1].tolist() == np.argsort(-values)[:, :k].tolist()


@pytest.mark.slow
@pytest.mark.on("cpu")
@pytest.mark.parametrize("size", [2**30 + 1, pytest.param(2**32 + 9, marks=pytest.mark.exhaustive)])
def test_argmax_of_more_than_a_billion_elements(device, size):
    host = untouched(size)
    host[[5, size - 1]] = 1, 2
    assert rnnx.from_dlpack(host).argmax().item() == size - 1


@pytest.mark.on("cpu")
@pytest.mark.exhaustive
def test_a_shared_array_past_the_limit_is_reduced_and_multiplied_but_never_copied(device):
    host = untouched(2**32 + 64)
    host[[5, 2**31 + 5, -1]] = 1, 2, 4
    x = rnnx.from_dlpack(host)
    assert x.sum().item() == 7 and x.reshape(-1, 64).sum(0)[[5, 63]].tolist() == [3, 4]
    assert (x.reshape(-1, 64) @ rnnx.ones(64, 1))[[0, 1, 2**25, -1], 0].tolist() == [1, 0, 2, 4]
    with pytest.raises(rnnx.DeviceError, match=f"{host.size:,} elements"):
        x + 1


@pytest.mark.on("cpu", CUDA_ALONE)
@pytest.mark.parametrize("sizes", [(41, 5, 6, 2), (1, 203, 7, 2), (1, 2, 203, 7), (2, 3, 5, 101), (1, 33, 35, 34)])
def test_a_matmul_whose_operand_is_too_large_to_copy_runs_in_parts(device, monkeypatch, sizes):
    batch, m, k, n = sizes
    a, b, bias = normal(batch, m, k), normal(batch, k, n, seed=1), normal(n)
    monkeypatch.setattr(oversized, "MAX_ELEMENTS", 1000)
    monkeypatch.setattr(oversized, "_SPLIT_ELEMENTS", 200)
    got = oversized.matmul(device, *map(device.upload, (a, b, bias)))
    assert_close(device.download(got), a @ b + bias)


@pytest.mark.double
def test_nvrtc_builds_the_kernels_that_have_indices_of_64_bits():
    def work():
        x = shared(rnnx.device(), spread_out(normal(3, 4), 0))
        return x + 1, x[[2]], x[2].sum(), x[2].argmax()

    sources = [(name, text) for name, text in workload.sources(card(), work) if "#define INDEX long" in text]
    assert {name for name, _ in sources} == {"map", "take", "reduce", "top"}
    for _, text in sources:
        nvrtc(text, "sm_90")
