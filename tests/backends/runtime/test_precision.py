"""`set_float32_matmul_precision`, and operands in bfloat16 under the CPU schedule."""

import functools
import time

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.codegen.cpu.loop import CpuLoop
from rnnx.backends.runtime import precision, tuner
from rnnx.backends.thresholds import cpu as thresholds
from tests.helpers import as_bfloat16, assert_close, at_precision, gradients, library, normal, paths, stepwise
from tests.targets import CLANG, with_limits

CPUS = ("cpu", CLANG, "opencl:pocl")


@functools.cache
def without_instructions(device):
    return with_limits(device, bfloat16_pairs="PLAIN")


@pytest.fixture
def rounding(device):
    """The device at medium precision. Where the processor has no instructions for that, plain arithmetic stands in."""
    chosen = device if device.schedule.precision("medium") == "medium" else without_instructions(device)
    with rnnx.use(chosen), at_precision("medium"):
        yield chosen


def assert_rounds_operands(m, depth, n):
    a, b, bias = normal(m, depth), normal(depth, n, seed=1), normal(n)
    left, right = rnnx.tensor(a), rnnx.tensor(b)
    for x in (left, rnnx.tensor(a.T).T, rnnx.tensor(a.repeat(2, 1))[:, ::2]):
        for w in (right, rnnx.tensor(b.T).T, rnnx.tensor(b.repeat(2, 1))[:, ::2]):
            assert_close(nn.functional.linear(x, w.T, rnnx.tensor(bias)), as_bfloat16(a) @ as_bfloat16(b) + bias, 2e-6)


def test_the_default_is_highest_and_other_words_are_refused():
    assert rnnx.get_float32_matmul_precision() == "highest"
    with at_precision("high"):
        for wrong, error in [("low", ValueError), ("Medium", ValueError), (None, TypeError), (16, TypeError)]:
            with pytest.raises(error, match=f"'highest'.*'high'.*'medium'.*got {wrong!r}"):
                rnnx.set_float32_matmul_precision(wrong)
        assert rnnx.get_float32_matmul_precision() == "high"


@pytest.mark.on(*CPUS)
def test_a_matmul_rounds_both_operands_and_nothing_else(rounding):
    for sizes in [(1, 1, 1), (1, 33, 70), (7, 2, 16), (53, 95, 130), (20, 1027, 65), (101, 64, 1)]:
        assert_rounds_operands(*sizes)


@pytest.mark.on("cpu")
def test_plain_arithmetic_rounds_as_the_instructions_do(device):
    with rnnx.use(without_instructions(device)), at_precision("medium"):
        assert_rounds_operands(53, 95, 130)


@pytest.mark.on("cpu")
def test_a_batch_of_matmuls_cut_into_many_launches(rounding, monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_LAUNCH_MACS", 3_000)
    a, b = normal(3, 14, 1501), normal(3, 1501, 21)
    assert_close(rnnx.tensor(a) @ rnnx.tensor(b), as_bfloat16(a) @ as_bfloat16(b), 2e-6)


@pytest.mark.on("cpu")
def test_what_is_not_finite_reaches_only_its_own_row(rounding):
    a = np.ones((4, 35), np.float32)
    a[1, 0], a[2, 33] = np.nan, np.inf
    got = (rnnx.tensor(a) @ rnnx.ones(35, 2)).numpy()
    np.testing.assert_array_equal(got[:, 0], [35, np.nan, np.inf, 35])


@pytest.mark.on("cpu")
def test_float64_and_high_precision_and_a_processor_without_the_instructions_round_nothing(rounding):
    a, b = normal(9, 40), normal(40, 17)
    exact = a.astype(float) @ b
    assert_close(rnnx.tensor(a, "float64") @ rnnx.tensor(b, "float64"), exact, 1e-13)
    with at_precision("high"):
        assert_close(rnnx.tensor(a) @ rnnx.tensor(b), exact, 2e-6)
    with rnnx.use(with_limits(rounding, bfloat16_pairs="")):
        assert_close(rnnx.tensor(a) @ rnnx.tensor(b), exact, 2e-6)


@pytest.mark.on("cpu")
@pytest.mark.parametrize("slow_packing, level", [(1, "medium"), (2, "highest")])
def test_instructions_that_are_no_quicker_are_not_used(rounding, monkeypatch, slow_packing, level):
    def workload(schedule, packing):
        return lambda: time.sleep(0.02 * (packing == slow_packing))

    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr("rnnx.backends.codegen.cpu.bfloat16._workload", workload)
    other = with_limits(rounding, bfloat16_pairs=rounding.limits.bfloat16_pairs)
    monkeypatch.setattr(tuner.cache, "read", lambda *key: None)
    monkeypatch.setattr(tuner.cache, "write", lambda *entry: None)
    assert other.schedule.precision("medium") == level


@pytest.mark.on("cpu")
def test_a_matrix_that_is_kept_exact_is_never_rounded(rounding):
    a, b = normal(9, 40), rnnx.tensor(normal(17, 40))
    precision.keep_exact(b._array)
    assert_close(rnnx.tensor(a) @ b.T, a @ b.numpy().T, 2e-6)


def rounding_lstm(torch, x, lengths, weight_ih, weight_hh, bias_ih, bias_hh):
    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, w):
            ctx.operands = a, w = a.bfloat16().float(), w.bfloat16().float()
            return a @ w.T

        @staticmethod
        def backward(ctx, g):
            (a, w), g = ctx.operands, g.bfloat16().float()
            return g @ w, g.T @ a

    h = c = torch.zeros(x.shape[1], weight_hh.shape[1])
    outputs = []
    for t, step in enumerate(x):
        i, f, g, o = (Matmul.apply(step, weight_ih) + Matmul.apply(h, weight_hh) + bias_ih + bias_hh).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outputs.append(h * torch.tensor(t < lengths)[:, None])
    return torch.stack(outputs)


@pytest.mark.on("cpu", "opencl:pocl")
@pytest.mark.parametrize("hidden, rows, team_size", [(37, 101, 1), (75, 1, 2), (531, 3, 2)])
def test_a_cell_rounds_the_operands_of_all_its_matmuls_in_both_passes(rounding, monkeypatch, hidden, rows, team_size):
    torch = library("torch")
    monkeypatch.setattr(rounding, "limits", rounding.limits._replace(wake_macs=1, cores=2))
    monkeypatch.setattr(CpuLoop, "team_size", lambda *args: team_size)
    layer, lengths = nn.LSTM(5, hidden), 4 - np.arange(rows) % 3
    x = rnnx.tensor(normal(4, rows, 5), requires_grad=True)
    leaves = [x, *layer.parameters()]
    theirs = [torch.tensor(leaf.numpy(), requires_grad=True) for leaf in leaves]

    y, want = layer(x, lengths=lengths)[0], rounding_lstm(torch, theirs[0], lengths, *theirs[1:])
    # A value near a tie may round either way. Without any rounding, the error would be over 1e-3.
    assert_close([y, *gradients(y, leaves)], [want, *gradients(want, theirs)], 2e-4)


@pytest.mark.on("cpu")
@pytest.mark.parametrize("wrap", [rnnx.capture, lambda step: step], ids=["captured", "replayed by itself"])
def test_recordings_and_packed_weights_follow_the_setting(rounding, wrap):
    model, frame = nn.Sequencer(nn.GRU(6, 40), nn.Linear(40, 3)).eval(), normal(2, 6)
    step, seen = wrap(model.step), {}
    with rnnx.no_grad():
        for level in ["highest", "medium"] * 2:
            with at_precision(level):
                for _ in range(4):
                    y = step(frame, step(frame, None)[1])[0].numpy()
                    np.testing.assert_array_equal(y, seen.setdefault(level, y))
    assert 1e-5 < np.abs(seen["medium"] - seen["highest"]).max() < 1e-2


@pytest.mark.on("cpu")
def test_a_captured_function_that_sets_the_precision_runs_plainly(rounding):
    @rnnx.capture
    def exact_square(x):
        with at_precision("highest"):
            return x @ x

    with pytest.warns(UserWarning, match="sets the precision"):
        assert_close(exact_square(normal(9, 9)), normal(9, 9) @ normal(9, 9), 2e-6)


@pytest.mark.on("cpu")
def test_a_cell_rounds_nothing_that_it_only_sums_or_moves(rounding):
    class Moves(nn.Cell):
        def forward(self, x, h):
            return x.cumsum(-1) + 0.3 * h.cumsum(-1) + 0.2 * h.flip(-1)

    model, x = nn.Sequencer(Moves(state_size=6)), rnnx.tensor(normal(3, 2, 6), requires_grad=True)
    assert paths(model, x) == ["fused"]
    got = [y := model(x)[0], *gradients(y, [x])]
    with rnnx.use("numpy"), stepwise():
        x = rnnx.tensor(x.numpy(), requires_grad=True)
        assert_close(got, [y := model(x)[0], *gradients(y, [x])], 2e-6)


def test_every_device_trains_at_medium_precision_even_if_it_changes_between_the_passes(device):
    layer, x = nn.GRU(3, 5), normal(4, 2, 3)
    want = gradients(layer(x), list(layer.parameters()))
    with at_precision("medium"):
        y = layer(x)
    assert_close(gradients(y, list(layer.parameters())), want, 2e-2)
    y = layer(x)
    with at_precision("medium"):
        assert_close(gradients(y, list(layer.parameters())), want, 2e-2)
