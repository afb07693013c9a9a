"""Cells with axes: what they may do, how large their programs are, and how their work and memory are shared out."""

from unittest import mock

import numpy as np
import pytest

import rnnx
from examples.cells import AttentionDecoder, GatedDeltaNet, Mamba, MinGRU, MuFuRu
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.cpu import loop as cpu_loop
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from rnnx.backends.ir.expr import nodes
from rnnx.backends.thresholds import cpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from tests import workload
from tests.backends.codegen.gpu import loops
from tests.helpers import array, assert_close, flatten, gradients, normal, paths, stepwise
from tests.targets import GPU_SCHEDULE, with_limits

F = nn.functional


class Equation(nn.Cell):
    """With parameters of the given shapes."""

    def __init__(self, equation, size=12, **shapes):
        super().__init__(state_size=size)
        self.equation = equation
        for number, (name, shape) in enumerate(shapes.items()):
            setattr(self, name, nn.Parameter(normal(*shape, seed=number) / shape[-1] ** 0.5))

    def forward(self, x, h):
        return self.equation(self, x, h)


class Clipped(rnnx.Function):
    """Two results, of which one is no float, and a gradient that is not linear."""

    @staticmethod
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(b)
        return a * b * scale, a > b

    @staticmethod
    def backward(ctx, g, _):
        return g.clamp(-0.1, 0.1) * ctx.saved_tensors[0], None, None


def with_gradient(of_shared):
    """A spike, whose other argument is not the step's own. It gets `of_shared(the spike's gradient, itself)`."""

    class Spike(rnnx.Function):
        @staticmethod
        def forward(ctx, v, threshold):
            ctx.save_for_backward(v, threshold)
            return (v > threshold).float()

        @staticmethod
        def backward(ctx, g):
            v, threshold = ctx.saved_tensors
            g = g / (1 + (v - threshold).square())
            return g, of_shared(g, threshold)

    return Spike.apply


def spiking(of_shared, shape=lambda v: v):
    spike = with_gradient(of_shared)
    return lambda m, x, h: h / 2 + spike(shape(x + h), m.w).view(h.shape) + spike(shape(x), m.w).view(h.shape)


def heads(h, count=3):
    return h.view(len(h), count, -1)


def merged_batch(m, x, h):
    a, b = h.view(-1, 2, 2), x.view(-1, 2, 2)
    return rnnx.bmm(a + 1, b).tanh().view(len(h), -1)


def joined_query(m, x, h):
    both = rnnx.cat([heads(h)[:, :1].repeat(1, 5, 1), m.memory[None].expand(len(h), 5, 2), (h * x)[:, :5, None]], -1)
    return x + F.pad((both @ m.w).tanh().flatten(1), (1, 1))


def likeliest(m, x, h):
    values, places = (h + x).topk(3)
    return rnnx.cat(
        [values, x.gather(1, places), m.table[places - 12].sum(1), F.one_hot(places[:, 0] % 3, 3) * h[:, :3]], 1
    )


def resampled(m, x, h):
    rows, particles = rnnx.arange(len(h)), heads(h + x)
    given = rnnx.full((len(h),), -1)
    return (particles[rows[:, None], particles.argmax(-1) % 3] * particles[rows, given, :][:, None]).tanh().flatten(1)


def around_the_largest(m, x, h):
    return x + h.gather(1, ((h + x).argmax(1, keepdim=True) + rnnx.arange(12)) % 12)


EQUATIONS = {
    "batch merged with heads": (merged_batch, {}),
    "batch last": (lambda m, x, h: (m.w @ h.T + x.T).tanh().T, {"w": (12, 12)}),
    "batch second": (lambda m, x, h: (rnnx.stack([h, x, h * x]).softmax(0) * m.w).sum(0), {"w": (3, 1, 12)}),
    "block diagonal": (
        lambda m, x, h: x + rnnx.einsum("bhi,hij->bhj", heads(h, 1), m.w).flatten(1).tanh(),
        {"w": (1, 12, 12)},
    ),
    "shared on both sides": (lambda m, x, h: (m.a @ heads(h + x) @ m.b).tanh().flatten(1), {"a": (3, 3), "b": (4, 4)}),
    "query joined to a memory": (joined_query, {"memory": (5, 2), "w": (7, 2)}),
    "input's heads": (lambda m, x, h: h / 2 + (F.normalize(heads(x), dim=1).mT @ m.w).flatten(1), {"w": (3, 3)}),
    "ties": (lambda m, x, h: (heads(x.round() + h * 0).amax(1, keepdim=True) + heads(h)).flatten(1), {}),
    "ranks": (likeliest, {"table": (12, 3)}),
    "one of each row": (lambda m, x, h: x + heads(h + x)[rnnx.arange(len(h)), x[:, :3].argmax(1) - 1].repeat(1, 3), {}),
    "one of a vector": (lambda m, x, h: (x + h).tanh() * m.v[(x + h).argmax(1)][:, None], {"v": (12,)}),
    "several of each row": (resampled, {}),
    "rows of a table": (lambda m, x, h: m.table[(h + x).argmax(1), :], {"table": (12, 12)}),
    "an order undone": (lambda m, x, h: (h + x).sort(1).values.gather(1, (h - x).argsort(1).argsort(1)).tanh(), {}),
    "a place and constants": (around_the_largest, {}),
    "a clamped count": (lambda m, x, h: x + h * ((9 * h).long().clamp(0, 99) % 3) / 2, {}),
    "a few long lines": (
        lambda m, x, h: (heads(h @ m.w).softmax(1) * rnnx.stack([x, h, h * x], 1)).sum(1),
        {"w": (12, 36)},
    ),
    "sorted": (lambda m, x, h: heads(h / 2 + x).sort(1).values.flatten(1), {}),
    "rolled often": (lambda m, x, h: sum((x + h * k).tanh().roll(k, 1) * h.roll(-k, 1).cos() for k in range(1, 8)), {}),
    "function": (lambda m, x, h: x + rnnx.where(*Clipped.apply(h, 0.5, x)[::-1], h), {}),
    "function of a vector": (spiking(lambda g, w: -g.sum(0) * w + g.mean(0) / 2), {"w": (12,)}),
    "function of a number": (spiking(lambda g, w: 3 * g.sum().view_as(w)), {"w": (1,)}),
    "function of heads": (
        spiking(lambda g, w: g.view(-1, 3, 4).sum(0).T.sum(1).unsqueeze(0) - g.sum(0), lambda v: v.view(-1, 4)),
        {"w": (1, 4)},
    ),
}


def assert_like_the_loop(model, x, *others, **options):
    assert set(paths(model, x, **options)) == {"fused"}
    leaves, got = [x, *others, *model.parameters()], model(x, **options)
    with stepwise():
        want = model(x, **options)
    assert_close([got, gradients(got, leaves)], [want, gradients(want, leaves)])


def inputs(*shape):
    return rnnx.tensor(normal(*shape), requires_grad=True)


@pytest.mark.slow(keep=20)
@pytest.mark.parametrize("name", EQUATIONS)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_spelling_fuses(name, batch):
    equation, shapes = EQUATIONS[name]
    assert_like_the_loop(nn.Sequencer(Equation(equation, **shapes)), inputs(4, batch, 12), reset=normal(4, batch) > 1)


def test_each_row_is_indexed_by_its_own_given_id_which_is_checked():
    ids = rnnx.tensor([2, -3, 1])
    model = nn.Sequencer(Equation(lambda m, x, h: x + heads(h)[rnnx.arange(3), ids].repeat(1, 3)))
    assert_like_the_loop(model, inputs(4, 3, 12))
    ids.fill_(3)
    with pytest.raises(IndexError, match="got 3"):
        model(inputs(4, 3, 12))[0].numpy()


@pytest.mark.parametrize(
    "equation",
    [
        lambda m, x, h: (h + x).repeat_interleave(2, 0).view(len(h), 2, 12).sum(1),
        lambda m, x, h: ((h + x).view(3 * len(h), 4) @ m.w).softmax(1).view(h.shape),
    ],
)
def test_an_empty_batch_may_be_merged_with_an_axis(equation):
    assert_like_the_loop(nn.Sequencer(Equation(equation, w=(4, 4))), inputs(4, 0, 12))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.exhaustive] * (name not in ("ranks", "shared on both sides", "function of heads"))
        )
        for name in EQUATIONS
    ],
)
def test_a_spelling_is_right_on_a_device(device, name):
    equation, shapes = EQUATIONS[name]
    assert_like_the_loop(nn.Sequencer(Equation(equation, **shapes)), inputs(4, 5, 12), lengths=[4, 0, 2, 4, 3])


@pytest.mark.parametrize(
    "equation",
    [
        lambda m, x, h: h - h.mean(0),
        lambda m, x, h: x @ (h.T @ h),
        lambda m, x, h: h.T.reshape(len(h), -1),
        lambda m, x, h: h.T,
    ],
)
def test_a_cell_that_mixes_rows_is_not_fused(equation):
    (record,) = rnnx.explain(nn.Sequencer(Equation(equation)), normal(2, 12, 12))
    assert record.path == "stepwise" and "batch axis" in record.reason


@pytest.mark.parametrize(
    "of_shared",
    [
        lambda g, w: g.sum(0).clamp(-0.1, 0.1),
        lambda g, w: g.sum(0) + w,
        lambda g, w: g.sum(0) * g.sum(0),
        lambda g, w: (g * g.sum(0)).sum(0),
        lambda g, w: g.sum(0).flip(0).amax().expand(12),
        lambda g, w: g.amax(0),
        lambda g, w: w,
    ],
)
def test_a_gradient_that_is_no_sum_over_the_rows_is_not_fused(of_shared):
    assert paths(nn.Sequencer(Equation(spiking(of_shared), w=(12,))), normal(2, 3, 12)) == ["stepwise"]


def test_a_function_gives_a_context_its_gradient():
    class Reads(nn.Cell):
        def forward(self, x, h, context):
            return h / 2 + with_gradient(lambda g, _: -g)(x + h, context)

    context = inputs(3, 12)
    assert_like_the_loop(nn.Sequencer(Reads(12)), inputs(4, 3, 12), context, context=context, lengths=[4, 0, 2])


@pytest.mark.slow
@pytest.mark.core
def test_matrices_attention_and_computed_ids_give_numpys_results(device):
    got = workload.remember()
    with rnnx.use("numpy"), stepwise():
        assert_close(got, workload.remember())


@pytest.mark.slow(keep=1)
@pytest.mark.on("numpy", "cpu", GPU_SCHEDULE)
@pytest.mark.parametrize(
    "make", [lambda: GatedDeltaNet(5, 36, heads=2), lambda: Mamba(5, 40, 8)], ids=["heads", "short lines"]
)
@pytest.mark.parametrize("lengths", [None, [11, 3, 0, 6, 9]])
def test_a_matrix_is_kept_at_intervals_and_computed_again(device, monkeypatch, make, lengths):
    monkeypatch.setattr(host_thresholds, "CHECKPOINT_MIN_INTERVAL", 3)
    monkeypatch.setattr(type(device), "window_bytes", 0)
    model, x = nn.Sequencer(make()), inputs(11, 5, 5)
    state = [inputs(*part.shape) for part in flatten(model(x)[1])]
    assert_like_the_loop(model, x, *state, state=(tuple(state),), lengths=lengths)
    y = model(x, lengths=lengths)[0].sum()
    twice = []
    for _ in range(2):
        x.grad = None
        y.backward(retain_graph=True)
        twice.append(array(x.grad))
    assert_close(twice[1], twice[0], 1e-6)


@pytest.mark.on("cpu")
def test_a_matrix_that_is_transposed_with_a_state_gets_its_gradient(device):
    def equation(m, x, state):
        h, s = state
        s = s / 2 + h[:, :, None] * x[:, None, :8]
        return ((s + m.w) * x[:, None, :8]).sum(2).tanh() + (m.v * x[:, None, 4:]).sum(2), s

    assert_like_the_loop(nn.Sequencer(Equation(equation, (40, (40, 8)), w=(40, 8), v=(40, 8))), inputs(9, 2, 12))


def loops_of(model, x, **options):
    """With the arrays that each was given."""
    device = rnnx.device()
    with mock.patch.object(device, "run_loop", wraps=device.run_loop) as spy:
        model(x, **options)[0].sum().backward()
    return {call.args[0]: call.args[2] for call in spy.call_args_list}


def test_a_matrixs_whole_history_is_never_held():
    held = loops_of(nn.Sequencer(GatedDeltaNet(5, 128, heads=1)), inputs(200, 8, 5))
    assert len(held) == 3 and max(slot.size for slots in held.values() for slot in slots) < 200 * 8 * 128**2 / 5


def test_a_cell_of_a_few_long_lines_stays_flat():
    assert [loop.is_flat for loop in loops_of(nn.Sequencer(MuFuRu(5, 64)), inputs(2, 2, 5))] == [True, True]


def attend(source, hidden=40):
    context = {"memory": inputs(2, source, hidden), "padding": np.zeros((2, source), bool)}
    return loops_of(nn.Sequencer(AttentionDecoder(5, hidden)), inputs(6, 2, 5), context=context)


def test_a_programs_size_does_not_depend_on_a_tensors_and_a_memory_is_not_copied_to_each_step():
    short, long = attend(9), attend(700)
    assert [[len(nodes(stage.program)) for stage in loop.stages] for loop in short] == [
        [len(nodes(stage.program)) for stage in loop.stages] for loop in long
    ]
    assert max(slot.size for slots in long.values() for slot in slots) == 2 * 700 * 40


@pytest.mark.on("cpu")
def test_a_memory_of_another_length_builds_no_loop(device):
    other = with_limits(device)
    other.build = mock.Mock(return_value=mock.Mock(library=mock.Mock()))
    built = []
    for source in (9, 23, 300):
        for loop in loops_on_numpy(source):
            assert other.declines(loop, FLOAT32) is None
        built.append(other.build.call_count)
    assert built == [2, 2, 2]


def loops_on_numpy(source):
    with rnnx.use("numpy"):
        return attend(source)


def planned(cell, rows=1):
    with rnnx.use("numpy"):
        return list(loops_of(nn.Sequencer(cell()), inputs(2, rows, 5)))


WIDE = {"units": lambda: MinGRU(5, 1024), "heads": lambda: GatedDeltaNet(5, 256), "channels": lambda: Mamba(5, 520, 8)}


@pytest.mark.slow(keep=1)
@pytest.mark.on("cpu")
@pytest.mark.parametrize("name", WIDE)
def test_one_row_is_spread_over_cores_that_never_wait(device, name):
    launched, run = [], cpu_loop.CpuLoop.run

    def spy(loop, *arguments):
        launched.append((loop.team_size(rows=1, cores=2), loop.barrier_free))
        run(loop, *arguments)

    with rnnx.use(with_limits(device, cores=2, wake_macs=1)), mock.patch.object(cpu_loop.CpuLoop, "run", spy):
        assert_like_the_loop(nn.Sequencer(WIDE[name]()), inputs(9, 1, 5))
    assert launched[0] == (2, True)


@pytest.mark.on("cpu")
def test_cores_that_wait_for_each_other_share_a_rows_nests(device, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_THREAD_MACS_PER_BARRIER", 1)
    with rnnx.use(with_limits(device, cores=2, wake_macs=1)):
        got = workload.remember(rows=1)
    with rnnx.use("numpy"):
        assert_close(got, workload.remember(rows=1))


@pytest.mark.on(GPU_SCHEDULE)
def test_one_row_is_spread_over_a_cards_groups_with_no_wait_between_them(device):
    card = with_limits(device, **loops.H100)
    for loop in planned(lambda: MinGRU(5, 1024)):
        choice = loops.top_candidate(card, loop)
        assert choice.blocks >= 32 and not any(choice.barriers(choice.split_for(1)))
    for loop in planned(lambda: GatedDeltaNet(5, 512, heads=8)):
        plans = gpu_loop.ranked(LoopSpec(card, loop, FLOAT32))
        assert plans["per-step, 8 rows"].split_for(1) == (8, False) and plans["block-persistent, 1 row"].parts == 8


@pytest.mark.on("numpy", GPU_SCHEDULE)
def test_a_cell_of_very_many_small_parts_fuses(device):
    class Many(nn.Cell):
        def __init__(self):
            super().__init__(state_size=3)
            self.linears = nn.ModuleList(nn.Linear(2, 3) for _ in range(60))

        def forward(self, x, h):
            for linear in self.linears:
                h = (h + linear(x)).tanh()
            return h

    assert_like_the_loop(nn.Sequencer(Many()), inputs(3, 2, 2))


@pytest.mark.slow
def test_a_cell_that_would_build_for_too_long_runs_step_by_step_at_once():
    def equation(m, x, h):
        for _ in range(400):
            h = (h + x).softmax(-1)
        return h

    with mock.patch.object(rnnx.device(), "declines") as build:
        (record,) = rnnx.explain(nn.Sequencer(Equation(equation)), normal(2, 2, 12))
    assert record.path == "stepwise" and "too long to build" in record.reason and not build.called


def test_a_cells_sizes_may_be_numpys_integers(device):
    model = nn.Sequencer(Equation(lambda m, x, h: (h + x).tanh(), np.int64(2000)))
    assert_like_the_loop(model, inputs(2, 1, 2000))
