"""Steps, batch, lengths, masks and resets are data to a replay: new ones record nothing, and change no result."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx._core.context import context, setting
from rnnx._jit.replayer import Replayer
from rnnx.backends.thresholds import host as thresholds
from tests.helpers import assert_close, flatten, normal
from tests.ops import test_operations
from tests.ops.vocabulary import FUSED, STEPWISE
from tests.targets import DOUBLE, EXHAUSTIVE, GPU_SCHEDULE

REPLAYING = ("cpu", "opencl:pocl", GPU_SCHEDULE, "cuda")
MAY_RUN_PLAINLY = pytest.mark.filterwarnings("ignore:.*cannot be replayed")


def plainly():
    return setting(context, "replays", False)


@pytest.fixture
def recordings(monkeypatch):
    """The functions that have been recorded, once for each time."""
    made, record = [], Replayer._record
    monkeypatch.setattr(Replayer, "_record", lambda self, *call: made.append(call[0]) or record(self, *call))
    return made


def draw_call(rng, smallest=0):
    """An input, and all three kinds of mask."""
    steps, batch = (int(rng.integers(smallest, 2) if rng.random() < 0.1 else rng.integers(2, 10)) for _ in range(2))
    masks = {
        "lengths": rng.integers(0, steps + 1, batch) if rng.random() < 0.8 else np.full(batch, steps),
        "mask": rng.random((steps, batch)) < rng.choice([0.02, 0.7, 1], p=[0.05, 0.6, 0.35]),
        "reset": rng.random((steps, batch)) < rng.choice([0, 0.2]),
    }
    return rng.standard_normal((steps, batch, 3), "f"), masks


def results_and_gradients(model, call):
    model.zero_grad()
    outputs = [y for y in flatten(call()) if y is not None]
    loss = sum((y * y).sum() for y in outputs)
    if loss.requires_grad:
        loss.backward()
    return [y.detach() for y in outputs], [p.detach() * 0 if p.grad is None else p.grad for p in model.parameters()]


@pytest.mark.slow
@pytest.mark.on(*REPLAYING)
def test_a_thousand_calls_of_any_sizes_and_masks(device, recordings):
    model, rng = nn.Sequencer(nn.LSTM(3, 4), nn.Linear(4, 2)), np.random.default_rng(0)
    count = 1000 if EXHAUSTIVE or device.backend == "cpu" else 100 if DOUBLE else 200

    def learn(x, state, masks):
        return results_and_gradients(model, lambda: model(x, (state,), **masks))

    captured = rnnx.capture(learn)
    for _ in range(count):
        x, masks = draw_call(rng)
        state = tuple(rng.standard_normal((2, 1, x.shape[1], 4), "f"))
        with plainly():
            want = learn(x, state, masks)
        assert_close([learn(x, state, masks), captured(x, state, masks)], [want] * 2, 1e-5)
    # Beside the first shapes, and those with a size that varies, there are calls without steps, rows or a live step.
    assert recordings.count(learn) <= 8 + 3 * (device.backend == "cuda")
    assert captured.args[0].replays > 0.85 * count


class Leaky(nn.Cell):
    def __init__(self):
        super().__init__(state_size=4)
        self.x, self.h, self.drop = nn.Linear(3, 4), nn.Linear(4, 4), nn.Dropout(0.2)

    def forward(self, x, h):
        return 0.5 * h + self.drop(self.x(x) + self.h(h)).tanh()


class Delta(nn.Cell):
    def __init__(self):
        super().__init__(state_size=((4, 4),), output_size=4)
        self.kv = nn.Linear(3, 8)

    def forward(self, x, state):
        (memory,), (k, v) = state, self.kv(x).tanh().chunk(2, -1)
        memory = 0.9 * memory + k[:, :, None] * v[:, None]
        return (memory * k[:, :, None]).sum(1), (memory,)


class Scanned(nn.Module):
    def __init__(self):
        self.x, self.start = nn.Linear(3, 4), nn.Linear(3, 4)

    def forward(self, x, **masks):
        return rnnx.scan(lambda h, u: ((h := (h + self.x(u)).tanh()), h), self.start(x[0]), x, **masks)


class Tagger(nn.Module):
    def __init__(self):
        self.table, self.layer, self.crf = nn.Embedding(5, 3), nn.GRU(3, 4), nn.CRF(4)

    def forward(self, x, lengths, **masks):
        tokens = (x[..., 0] > 0).long() + 2 * (x[..., 1] > 0).long()
        scores = self.layer(self.table(tokens) + x, lengths=lengths)[0]
        chosen = self.crf.decode(scores, lengths=lengths).float()
        return self.crf(scores, tokens, lengths=lengths), nn.cross_entropy(scores, tokens), chosen, scores[-1]


MODELS = {
    "stack": lambda: nn.GRU(3, 4, 2, dropout=0.3),
    "bidirectional": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "options": lambda: nn.LSTM(3, 4, proj_size=2, layer_norm=True, recurrent_dropout=0.2, zoneout=0.1),
    "members": lambda: nn.Sequencer(
        nn.CausalConv(3, 4, 3), nn.LockedDropout(0.3), nn.Residual(nn.LayerNorm(4), nn.RNNCell(4, 4)), nn.Dropout(0.1)
    ),
    "both ways": lambda: nn.BiSequencer(nn.Sequencer(nn.GRUCell(3, 4), nn.Linear(4, 2))),
    "own cell": lambda: nn.Sequencer(Leaky()),
    "matrix state": lambda: nn.Sequencer(Delta()),
    "scan": Scanned,
    "tagger": Tagger,
}


@pytest.mark.slow(keep=2)
@pytest.mark.on("cpu", *REPLAYING[1:] * EXHAUSTIVE)
@pytest.mark.parametrize("kinds", [(), ("lengths",), ("lengths", "mask", "reset")], ids="+".join)
@pytest.mark.parametrize("name", MODELS)
def test_any_model(device, recordings, name, kinds):
    model, rng = MODELS[name](), np.random.default_rng(1)
    kinds = kinds or ("lengths",) * (name == "tagger")

    def learn(x, masks):
        return results_and_gradients(model, lambda: model(x, **masks))

    def infer(x, masks):
        with rnnx.no_grad():
            return [y for y in flatten(model(x, **masks)) if y is not None]

    ways = [(learn, rnnx.capture(learn)), (infer, rnnx.capture(infer))]
    for number in range(40):
        x, masks = draw_call(rng, smallest=1)
        x, masks = rnnx.tensor(x), {kind: masks[kind] for kind in kinds}
        for function, captured in ways:
            found = []
            for mode, way in (
                (plainly, function),
                (contextlib.nullcontext, function),
                (contextlib.nullcontext, captured),
            ):
                rnnx.manual_seed(number)
                with mode():
                    found.append(way(x, masks))
            assert_close(found[1:], found[:1] * 2, 1e-5)
    assert max(map(recordings.count, (learn, infer))) <= 9


def test_token_zero_masks_a_step_of_a_replay(device):
    model, rng = nn.Sequencer(nn.Embedding(4, 3), nn.GRUCell(3, 4), mask_zero=True), np.random.default_rng(0)
    captured = rnnx.capture(rnnx.no_grad(model))
    for _ in range(20):
        tokens = rng.integers(0, 4, rng.integers(3, 8, 2))
        with plainly():
            want = model(tokens)
        assert_close([model(tokens), captured(tokens)], [want] * 2, 1e-5)
    assert captured.args[0].recordings <= 5


COMPUTED = {
    "mask": lambda model, x, tokens: model(x, mask=tokens != 0),
    "lengths and reset": lambda model, x, tokens: model(x, lengths=(tokens > 0).sum(0), reset=x[..., 0] > 1),
    "twice": lambda model, x, tokens: model(y := model(x, mask=tokens > 1)[0], mask=y[..., 0] > 0),
    "mask_zero": lambda model, x, tokens: model(x * (tokens > 0)[..., None]),
}


@pytest.mark.on("cpu", "opencl:pocl", "cuda")
@pytest.mark.parametrize("name", COMPUTED)
def test_a_mask_may_be_computed_from_the_arguments(device, name):
    model, rng = nn.GRU(3, 3, mask_zero=name == "mask_zero"), np.random.default_rng(0)

    def learn(x, tokens):
        return results_and_gradients(model, lambda: COMPUTED[name](model, x, tokens))

    captured = rnnx.capture(learn)
    for _ in range(20):
        tokens = rng.integers(0, 4, rng.integers(3, 8, 2))
        x = rnnx.tensor(rng.standard_normal((*tokens.shape, 3)))
        with plainly():
            want = learn(x, rnnx.tensor(tokens))
        assert_close([captured(x, tokens), learn(x, rnnx.tensor(tokens))], [want] * 2, 1e-5)
    assert captured.args[0].replays >= 13


@pytest.mark.on("cpu")
def test_a_mask_that_follows_a_write_or_a_draw_is_not_computed_ahead(device):
    model, limit = nn.GRU(3, 3).requires_grad_(False), rnnx.zeros(())

    def after_a_write(x):
        limit.add_(0.25)
        return model(x, mask=x[..., 0] > limit)[0]

    for function in (after_a_write, lambda x: model(x, mask=rnnx.rand(5, 4) > 0.5)[0]):
        found = []
        for way in (function, rnnx.capture(function)):
            rnnx.manual_seed(0)
            limit.zero_()
            with pytest.warns(UserWarning, match="has computed") if way is not function else contextlib.nullcontext():
                found.append([way(rnnx.tensor(normal(5, 4, 3))) for _ in range(4)])
        assert_close(*found, 0)


def _gradient_of(function, *tensors):
    leaves = [x.detach().clone().requires_grad_() for x in tensors]
    outputs = flatten(function(rnnx, *leaves))
    if tracked := [y for y in outputs if y.requires_grad]:
        sum((y.sin()).sum() for y in tracked).backward()
    return [y.detach() for y in outputs], [x.grad for x in leaves if x.grad is not None]


def _equals_plain_calls(function, shapes_of_calls):
    """Whether it is replayed or not. Some functions take only certain sizes, and must then fail as they do plainly."""
    captured = rnnx.capture(lambda *tensors: _gradient_of(function, *tensors))
    for number, shapes in enumerate(shapes_of_calls):
        tensors = [rnnx.tensor(normal(*shape, seed=number + 10 * index)) for index, shape in enumerate(shapes)]
        try:
            rnnx.manual_seed(number)
            want = _gradient_of(function, *tensors)
        except (ValueError, IndexError) as error:
            with pytest.raises(type(error)):
                captured(*tensors)
            continue
        rnnx.manual_seed(number)
        for got, expected in zip(flatten(captured(*tensors)), flatten(want), strict=True):
            np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.slow(keep=8)
@pytest.mark.on("cpu")
@MAY_RUN_PLAINLY
@pytest.mark.parametrize("name", FUSED | STEPWISE)
def test_any_function_of_any_batch(device, name):
    _equals_plain_calls((FUSED | STEPWISE)[name], [[(batch, 8)] for batch in (3, 5, 4, 8, 1, 2, 3, 7)])


@pytest.mark.slow(keep=10)
@pytest.mark.on("cpu")
@MAY_RUN_PLAINLY
@pytest.mark.parametrize("name", test_operations.CASES)
def test_any_operation_with_every_size_varying(device, name):
    function, *shapes = test_operations.CASES[name]
    grown = [[tuple(n + more * (n > 1) for n in shape) for shape in shapes] for more in (0, 1, 2, 0, 5, -1, 1)]
    _equals_plain_calls(function, grown)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() / len(x),
        lambda x: x * x.shape[0],
        lambda x: x + rnnx.arange(x.size(0))[:, None],
        lambda x: x * 2 if x.shape[0] > 3 else x,
        lambda x: x * 2 if x.shape == (4, 2) else x,
        lambda x: x * {(4, 2): 2}.get(x.shape, 1),
        lambda x: x * np.prod(x.shape).item(),
        lambda x: x * len(str(x.shape).replace("4", "four")),
        lambda x: x * x.numel(),
        lambda x: rnnx.stack([row * number for number, row in enumerate(x)]),
        lambda x: (x, x.shape, x.shape[0]),
    ],
)
def test_a_function_that_looks_at_a_size_is_guarded_on_it(device, function):
    captured = rnnx.capture(function)
    for rows in (2, 3, 4, 5, 4, 2, 3):
        x = rnnx.tensor(normal(rows, 2))
        assert_close(captured(x), function(x), 0)


@pytest.mark.on("cpu")
def test_a_size_that_stays_the_same_may_be_looked_at(device, recordings):
    captured = rnnx.capture(lambda x: x.reshape(-1, x.shape[-1])[1:].mean(0) / x.size(-1) ** 0.5)
    for rows in range(3, 30):
        assert_close(captured(x := normal(rows, 2, 4)), x.reshape(-1, 4)[1:].mean(0) / 2)
    assert len(recordings) == 2


@pytest.mark.on("cpu")
def test_what_outlives_a_refused_recording_is_an_ordinary_tensor(device):
    model = nn.GRU(3, 4)
    captured = rnnx.capture(lambda x, lengths: model(x, lengths=lengths)[0][1:])
    with pytest.warns(UserWarning, match="graph is still alive"):
        for steps in (4, 5, 6):
            x, lengths = normal(steps, 2, 3), np.array([steps, 2])
            got = results_and_gradients(model, lambda: captured(x, lengths))  # noqa: B023
            assert_close(got, results_and_gradients(model, lambda: model(x, lengths=lengths)[0][1:]))  # noqa: B023
            assert {type(size) for size in got[0][0].shape} == {int}


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda x, n: x[:3] * n, r"n keeps changing \(it is \d+, and was \d+; pass its values as an array"),
        (lambda x, n: x / len(x), r"a size that it looks at keeps changing, at .*x / len\(x\)"),
    ],
)
def test_a_function_that_keeps_missing_says_why_once_and_is_seldom_recorded(device, recordings, function, cause):
    captured, data = rnnx.capture(function), rnnx.tensor(normal(2100))
    with pytest.warns(UserWarning, match=cause) as caught:
        for n in range(3, 2000):
            x = data[: n if "size" in cause else 5]
            assert_close(captured(x, n if "n keeps" in cause else 0), function(x, n), 0)
    assert len(caught) == 1 and len(recordings) <= thresholds.FREE_RECORDINGS + 3


@pytest.mark.slow
@pytest.mark.on("cpu")
def test_memory_is_flat_over_ever_new_shapes(device, monkeypatch):
    calls = 100_000 if EXHAUSTIVE else 2400
    monkeypatch.setattr(thresholds, "MAX_KEPT_LAUNCHES", 256)
    monkeypatch.setattr(thresholds, "MAX_BINDINGS", 32)
    model, rng, x = nn.Sequencer(nn.GRU(3, 4), nn.Linear(4, 2)), np.random.default_rng(0), normal(40, 40, 3)

    def held_after(count):
        for _ in range(count):
            steps, batch = rng.integers(1, 41, 2)
            lengths = rng.integers(0, steps + 1, batch) if rng.random() < 0.5 else None
            with rnnx.no_grad() if rng.random() < 0.5 else contextlib.nullcontext():
                y = model(x[:steps, :batch], lengths=lengths)[0]
            if y.requires_grad:
                y.sum().backward()
        gc.collect()
        return len(gc.get_objects()), device._pool.held_bytes

    (objects, memory), (later_objects, later_memory) = held_after(calls // 2), held_after(calls // 2)
    assert later_objects < objects + 5000 and later_memory < memory + (4 << 20)


@pytest.mark.on(*REPLAYING)
@pytest.mark.parametrize("wrap", [lambda step: step, rnnx.capture], ids=["automatic", "captured"])
def test_threads_step_one_model_at_once(device, wrap):
    model, results = nn.Sequencer(nn.LSTM(3, 8), nn.Linear(8, 2)).eval(), {}
    step = wrap(model.step)

    def stream(number):
        state, outputs = None, []
        with rnnx.use(device), rnnx.no_grad():
            for frame in normal(30, number + 1, 3):
                y, state = step(frame, state)
                outputs.append(y)
        results[number] = rnnx.stack(outputs)

    threads = [threading.Thread(target=stream, args=(number,)) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for number in range(4):
        assert_close(results[number], model(normal(30, number + 1, 3))[0], 1e-5)


@pytest.mark.slow
@pytest.mark.on("cpu")
@pytest.mark.parametrize("name", [name for name in MODELS if name != "tagger"])
def test_recordings_keep_no_model_alive(device, name):
    def train():
        model, rng = MODELS[name](), np.random.default_rng(0)
        adam = optim.Adam(model.parameters())
        for _ in range(5):
            x, masks = draw_call(rng, smallest=1)
            y = flatten(model(rnnx.tensor(x), **masks))[0]
            nn.mse_loss(y, y.detach() * 0).backward()
            adam.step()
        return [weakref.ref(part) for part in (model, *(p._array.storage for p in model.parameters()))]

    held = train()
    gc.collect()
    gc.collect()
    assert not any(part() for part in held)
