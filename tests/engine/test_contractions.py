"""Matmuls and convolutions at every pixel, sensor or head of a row, which run on a device's tiles."""

import random
from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.contraction import fills_tiles
from rnnx.backends.codegen.cpu.contraction import CpuContractions
from rnnx.backends.codegen.cpu.loop import CpuLoop
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.codegen.gpu.schedule import GpuSchedule
from rnnx.backends.codegen.gpu.strategies.per_step import PerStep
from rnnx.backends.ir.loop import At
from rnnx.backends.thresholds import cpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from rnnx.nn._layers.convolutions import _convolution
from tests.backends.codegen.gpu import loops
from tests.engine.test_axes import Equation, assert_like_the_loop, inputs, loops_of
from tests.helpers import array, assert_close, normal
from tests.targets import CUDA_ALONE, EXHAUSTIVE, GPU_SCHEDULE, with_limits

F = nn.functional
RAGGED = [4, 0, 2, 4, 3]


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    return _convolution("conv2d", 2, (x, weight, bias), stride, padding, dilation, groups)


def shaped(h, *sizes):
    return h.reshape(len(h), *sizes)


def folded(y, like):
    """Any number of elements, as a new state."""
    y = y.flatten(1).tanh()
    return like / 2 + F.pad(y, (0, -y.shape[1] % like.shape[1])).reshape(len(y), -1, like.shape[1]).mean(1)


def conv_gru(m, x, h):
    x, h = shaped(x, 4, 5, 7), shaped(h, 4, 5, 7)
    r, z = conv2d(rnnx.cat([x, h], 1), m.gates, m.bias, padding=1).sigmoid().chunk(2, 1)
    new = conv2d(x, m.enter, padding=1) + conv2d(r * h, m.new, padding=1)
    return (z * h + (1 - z) * new.tanh()).flatten(1)


def graph(m, x, h):
    own = rnnx.cat([shaped(x, 14, 10)[..., :3], shaped(h, 14, 10)], -1)
    return F.linear(rnnx.cat([own, rnnx.einsum("nm,bmc->bnc", m.roads, own)], -1), m.w).tanh().flatten(1)


def self_attention(m, x, h):
    slots = shaped(h + x, 2, 17, 16)
    return ((slots @ m.w @ slots.mT / 8).softmax(-1) @ slots).flatten(1).tanh()


CELLS = {
    "convolutional GRU": (
        conv_gru,
        140,
        {"gates": (8, 8, 3, 3), "bias": (8,), "enter": (4, 4, 3, 3), "new": (4, 4, 3, 3)},
    ),
    "graph": (graph, 140, {"roads": (14, 14), "w": (10, 26)}),
    "blocks": (
        lambda m, x, h: folded(rnnx.einsum("bgi,gio->bgo", shaped(h + x, 4, 35), m.w), h),
        140,
        {"w": (4, 35, 70)},
    ),
    "blocks at every line": (lambda m, x, h: folded(shaped(h + x, 2, 7, 10) @ m.w, h), 140, {"w": (2, 10, 19)}),
    "blocks on the left": (lambda m, x, h: folded(m.w @ shaped(h + x, 2, 7, 10), h), 140, {"w": (2, 18, 7)}),
    "one weight twice": (lambda m, x, h: folded((shaped(h, 10, 16) @ m.w).tanh() @ m.w.T, h) + x, 160, {"w": (16, 16)}),
    "a deep sum": (lambda m, x, h: folded(shaped(h + x, 2, 300) @ m.w / 8, h), 600, {"w": (300, 5)}),
    "the state itself": (lambda m, x, h: (shaped(h + x, 10, 16) @ m.w / 2).flatten(1), 160, {"w": (16, 16)}),
    "no shared operand": (self_attention, 544, {"w": (16, 16)}),
}


def model_of(name):
    equation, size, shapes = CELLS[name]
    return nn.Sequencer(Equation(equation, size, **shapes)), size


def assert_right(name, rows=5, **options):
    model, size = model_of(name)
    state = inputs(rows, size)
    assert_like_the_loop(model, inputs(4, rows, size), state, state=(state,), **options)


@pytest.fixture
def always_tiled(monkeypatch):
    """A GPU's cost model would leave contractions as small as these in their nests."""
    monkeypatch.setattr(GpuSchedule, "preferred", "per-step")
    monkeypatch.setattr(PerStep, "tiled", lambda self, rows, split: list(self.contractions))


@pytest.mark.slow(keep=1)
@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("name", CELLS)
def test_a_contraction_gives_the_loops_results(device, name):
    assert_right(name, lengths=RAGGED)


@pytest.mark.core
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "graph")) for name in CELLS]
)
def test_every_devices_tiles_give_the_loops_results(device, always_tiled, name):
    is_gpu = device.backend != "numpy" and device.schedule.name == "gpu"
    with rnnx.use(with_limits(device) if is_gpu else device):  # which has chosen no strategy for this loop yet
        assert_right(name, lengths=RAGGED)


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE)
@pytest.mark.parametrize("parts", [1, 3])
def test_a_gpus_tiles_take_turns_with_its_nests(device, always_tiled, monkeypatch, parts):
    loops.split_rows(monkeypatch, parts)
    with rnnx.use(with_limits(device)):
        assert_right("convolutional GRU", rows=3, lengths=[4, 1, 3])


@pytest.mark.slow
@pytest.mark.on("cpu")
def test_float64_has_tiles_too(device):
    model, size = model_of("convolutional GRU")
    assert_like_the_loop(
        model.to(dtype="float64"), rnnx.tensor(normal(3, 2, size), dtype="float64", requires_grad=True)
    )


@pytest.mark.parametrize("name", CELLS)
def test_a_weights_gradient_is_not_summed_in_the_loop(name):
    model, size = model_of(name)
    forward, backward = loops_of(model, inputs(2, 3, size))
    assert any(map(fills_tiles, forward.stages)) and any(map(fills_tiles, backward.stages))
    sums = [store.target.width for stage in backward.stages for store in stage.stores if store.add]
    assert all(width <= 8 for width in sums)  # only a bias


@pytest.mark.on("cpu")
@pytest.mark.parametrize("name", ["convolutional GRU", "graph", "blocks"])
@pytest.mark.parametrize("rows", [1, 3])
def test_cores_share_the_contractions_of_few_rows(device, monkeypatch, name, rows):
    monkeypatch.setattr(thresholds, "MIN_THREAD_MACS_PER_BARRIER", 1)
    monkeypatch.setattr(thresholds, "MAX_LAUNCH_MACS", 50_000)
    with rnnx.use(with_limits(device, cores=7, wake_macs=1, cache_bytes=4096)):
        assert_right(name, rows)


@pytest.mark.on("numpy", "cpu", GPU_SCHEDULE)
def test_a_state_that_is_kept_at_intervals_may_be_convolved(device, always_tiled, monkeypatch):
    def equation(m, x, state):
        h, image = state
        image = conv2d(image + (x + h)[:, None, None], m.w, padding=1).tanh()
        return image.mean((1, 2)), image

    monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", 3)
    monkeypatch.setattr(type(device), "window_bytes", 0)
    model, x = nn.Sequencer(Equation(equation, (6, (4, 5, 6)), w=(4, 4, 3, 3))), inputs(8, 3, 6)
    assert any(ref.at is At.BEFORE for loop in loops_of(model, x) for stage in loop.stages for ref in stage.refs)
    assert_like_the_loop(model, x, lengths=[8, 2, 7])


def random_convolution(seed):
    """The shapes of a row's images and of the weight, and the options."""
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 2, 3])
    channels, outputs = rng.choice([1, 2, 5]), rng.choice([1, 4, 9])
    taps, stride, dilation = ([rng.randint(1, high) for _ in range(rank)] for high in (4, 3, 2))
    padding = [rng.randint(0, 4) for _ in range(rank)]
    sizes = [rng.randint(7, 70 if rank == 1 else 19) for _ in range(rank)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (rng.choice([1, 2]), groups * channels, *sizes), (groups * outputs, channels, *taps), options


@pytest.mark.slow(keep=3)
@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("seed", range(200 if EXHAUSTIVE else 40))
def test_a_convolution_gives_pytorchs_results(device, seed):
    torch = pytest.importorskip("torch")
    if device.backend == "cpu" and seed >= 6 and not EXHAUSTIVE:
        pytest.skip("each is a build")
    image, filters, options = random_convolution(seed)
    size, name = int(np.prod(image)), f"conv{len(image) - 2}d"

    def step(functions, w, x, h):
        convolve = conv2d if (functions, name) == (F, "conv2d") else getattr(functions, name)
        y = convolve((x + h).reshape(-1, *image[1:]), w, **options).reshape(len(h), -1).tanh()
        return functions.pad(y, (0, -y.shape[1] % size)).reshape(len(h), -1, size).mean(1)

    cell, x = Equation(lambda m, x, h: step(F, m.w / 4, x, h), size, w=filters), inputs(3, 2, size)
    model, seed_of_output = nn.Sequencer(cell), normal(3, 2, size, seed=1)
    assert [record.path for record in rnnx.explain(model, x)] == ["fused"]
    y = model(x)[0]
    y.backward(rnnx.tensor(seed_of_output))

    their_x, their_w = (torch.tensor(array(leaf), requires_grad=True) for leaf in (x, cell.w))
    states = [torch.zeros(2, size)]
    for each in their_x:
        states.append(step(torch.nn.functional, their_w / 4, each, states[-1]))
    want = torch.stack(states[1:])
    want.backward(torch.tensor(seed_of_output))
    assert_close([y, x.grad, cell.w.grad], [t.detach().numpy() for t in (want, their_x.grad, their_w.grad)])


@pytest.mark.parametrize("batch", [1, 3])
def test_each_row_may_have_filters_of_its_own(batch):
    def equation(m, x, h):
        return folded(F.conv1d(m.signal, shaped(h + x, 2, 6)).transpose(0, 1), h)

    assert_like_the_loop(nn.Sequencer(Equation(equation, signal=(2, 2, 30))), inputs(3, batch, 12))


def test_a_convolution_of_the_input_alone_leaves_the_loop_flat():
    def equation(m, x, h):
        return (conv2d(shaped(x, 2, 6, 6), m.w, stride=2).relu().flatten(1) @ m.v + h).tanh()

    model, x = nn.Sequencer(Equation(equation, w=(5, 2, 3, 3), v=(20, 12))), inputs(4, 5, 72)
    assert all(loop.is_flat for loop in loops_of(model, x))
    assert_like_the_loop(model, x, lengths=RAGGED)


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize(("side", "channels", "is_tiled"), [(32, 64, True), (4, 4, False)])
def test_a_card_tiles_the_contractions_that_pay_for_a_launch(device, side, channels, is_tiled):
    def equation(m, x, h):
        return conv2d(shaped(h, channels, side, side) + x[:, :, None, None], m.w, padding=1).flatten(1).tanh()

    with rnnx.use("numpy"):
        cell = Equation(equation, channels * side**2, w=(channels, channels, 3, 3))
        planned = loops_of(nn.Sequencer(cell), inputs(1, 1, channels))
    for loop in planned:
        plan = loops.top_candidate(with_limits(device, **loops.H100), loop)
        assert (isinstance(plan, PerStep) and bool(plan.tiled(16, plan.split_for(16)))) == is_tiled


@pytest.mark.on("cpu")
def test_an_image_of_another_size_builds_no_loop(device):
    def planned(side):
        def equation(m, x, h):
            return conv2d(shaped(h + x, 8, side, side), m.w, padding=1).flatten(1).tanh()

        with rnnx.use("numpy"):
            return loops_of(nn.Sequencer(Equation(equation, 8 * side**2, w=(8, 8, 3, 3))), inputs(2, 1, 8 * side**2))

    other = with_limits(device, vector_bytes=32)  # lines of only a few vectors are unrolled in another way
    with mock.patch.object(other, "build", wraps=other.build) as build:
        assert not any(other.declines(loop, FLOAT32) for side in (128, 192) for loop in planned(side))
    assert build.call_count == 2


@pytest.mark.on("cpu")
@pytest.mark.parametrize(("outputs", "rows", "team_size"), [(128, 4, 1), (128, 1, 2), (4096, 4, 2)])
def test_a_cell_of_many_stages_shares_only_large_weights_unless_a_core_is_idle(device, outputs, rows, team_size):
    def equation(m, x, h):
        return folded(rnnx.einsum("bgi,gio->bgo", shaped(h + x, 4, 80), m.w), h)

    with rnnx.use("numpy"):
        forward, _ = loops_of(nn.Sequencer(Equation(equation, 320, w=(4, 80, outputs))), inputs(2, 1, 320))
    other = with_limits(device, cores=2, cache_bytes=64 << 10)
    loop = CpuLoop(CpuContractions(CpuMatmul(other)), forward, FLOAT32, packing=1)
    assert len(forward.stages) > 2 and loop.team_size(rows, cores=2) == team_size
