"""Each call of a captured function has the plain function's results and effects."""

import collections
import copy
import gc
import itertools
import pickle
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx.backends.thresholds import host as thresholds
from tests.helpers import Runs, assert_close, flatten, normal, unobserved

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed")

X = normal(6, 2, 3)


@pytest.fixture
def replaying(device):
    if device.backend == "numpy":
        pytest.skip("NumPy runs every function plainly")
    return device


@pytest.fixture
def cpu():
    with rnnx.use("cpu") as device:
        yield device


def counted(function):
    """The captured function, and a count of the times that its Python runs."""
    runs = Runs()
    return rnnx.capture(lambda *args, **kwargs: runs.add() or function(*args, **kwargs)), runs


def small_model():
    return nn.Sequencer(nn.LSTM(3, 4), nn.Linear(4, 3))


@pytest.mark.core
def test_a_stream_is_replayed_and_its_results_are_the_callers_own(replaying):
    model = small_model()
    step, runs = counted(model.step)
    state, outputs = None, []
    with rnnx.no_grad():
        for frame in rnnx.tensor(X):
            y, state = step(frame, state)
            outputs.append(y)
    assert_close([rnnx.stack(outputs), state], model(X), 1e-6)
    assert len(runs) == 2


def updater(model, optimizer):
    def update(x, target):
        optimizer.zero_grad()
        y, state = model(x + 0.1 * rnnx.randn(3))
        loss = nn.mse_loss(y, target)
        loss.backward()
        norm = optim.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss, norm, state

    return update


def test_a_whole_update_is_recorded_once(replaying):
    results = []
    for capturing in (False, True):
        rnnx.manual_seed(0)
        model = nn.Sequencer(nn.LSTM(3, 4, weight_dropout=0.2), nn.Dropout(0.2), nn.Linear(4, 3))
        adam = optim.Adam(model.parameters(), lr=0.1)
        update, runs = counted(updater(model, adam)) if capturing else (updater(model, adam), [])
        own = []
        for number in range(4):
            own.append(update(normal(6, 2, 3, seed=number), X))
            own.append([p.grad for p in model.parameters()])
            adam.lr *= 0.5
        results.append([own, list(model.parameters()), model(X)])
        assert [state["step"] for state in adam.state_dict()["state"].values()] == [4] * 6
    assert_close(*results, 0)
    assert len(runs) == 1


def test_tokens_targets_and_flags_are_data(replaying):
    model = nn.Sequencer(nn.Embedding(5, 3), nn.GRUCell(3, 4), nn.Linear(4, 5), mask_zero=True)

    def score(tokens, state, live, reset, targets):
        model.zero_grad()
        logits, state = model.step(tokens, state, live, reset)
        loss = nn.cross_entropy(logits, targets, mask=live)
        loss.backward()
        return [logits, state, loss, *(p.grad for p in model.parameters())]

    (captured, runs), rng = counted(score), np.random.default_rng(0)
    for number in range(8):
        live, reset = rng.random((2, 4)) < [[0.7], [0.3]]
        tokens, targets = np.where(live, rng.integers(0, 5, (2, 4)), 99)
        arguments = tokens, (normal(4, 4, seed=number),), live, reset, targets
        assert_close(captured(*arguments), score(*arguments), 1e-5)
    assert len(runs) == 1
    for wrong in ([7, 1, 1, 1], [1, 1, 1, 1]), ([1, 1, 1, 1], [1, 1, 7, 1]):
        with pytest.raises(IndexError, match="got 7"):
            captured(np.array(wrong[0]), arguments[1], live | True, reset, np.array(wrong[1]))
    captured(*arguments)
    assert len(runs) == 3  # a bad call runs plainly, and costs no recording


def test_an_id_computed_on_the_device_is_checked_at_the_next_read(replaying):
    table = nn.Embedding(5, 3).requires_grad_(False)
    shifted = rnnx.capture(lambda ids: table(ids + 1))
    shifted(np.array([1])).numpy()
    rows = shifted(np.array([4]))
    with pytest.raises(IndexError, match="got 5"):
        rows.numpy()


def test_other_lengths_record_nothing(cpu):
    model = small_model().requires_grad_(False)
    run, runs = counted(lambda x, lengths: model(x, lengths=lengths))
    for lengths in ([6, 2], [1, 3], [6, 2], [1, 3]):
        for given in (np.array(lengths), rnnx.tensor(lengths) + 0):
            assert_close(run(X, given), model(X, lengths=lengths), 0)
    assert len(runs) == 2  # for an array and for a tensor


def test_a_mask_from_outside_is_read_as_it_is_now(cpu):
    model, mask = small_model().requires_grad_(False), rnnx.tensor(X[..., 0] > 0)
    run = rnnx.capture(lambda x: model(x, mask=mask))
    run(X), mask.copy_(X[..., 1] > 0)
    assert_close(run(X), model(X, mask=mask), 0)


Pair = collections.namedtuple("Pair", "first second")


def test_arguments_and_results_may_be_any_trees(cpu):
    def mixed(items, *, scale, option=None):
        assert isinstance(items["pair"].first, rnnx.Tensor)
        return {"sum": [items["pair"].first * scale + items["pair"].second[0]], "same": Pair(option, scale)}

    run, runs = counted(mixed)
    for scale in (2, 2, 2.0, -0.0, 0.0, 2):
        result = run({"pair": Pair(X[:, 0], [rnnx.tensor(X[:, 1].T).T])}, scale=scale)
        assert_close(result["sum"], [X[:, 0] * scale + X[:, 1]], 1e-6)
        assert type(result["same"]) is Pair and repr(result["same"].second) == repr(scale)
    assert len(runs) == 4


def test_writes_in_place_reach_arguments_and_spare_constants(cpu):
    @rnnx.capture
    def accumulate(total, x):
        start = rnnx.tensor([1.0])
        start.copy_(start + x)
        return total.copy_(total + start)

    total = rnnx.zeros(1)
    results = [accumulate(total, np.array([n], "f")) for n in range(3)]
    assert [t.item() for t in (*results, total)] == [1, 3, 6, 6]


def test_what_a_function_makes_and_keeps_is_safe_from_replays(cpu):
    kept, totals = [], {}
    append = unobserved(kept.append)

    @rnnx.capture
    def keep(x):
        append(x * 2)
        if not totals:
            totals["x"] = rnnx.zeros(1)
        return totals["x"].copy_(totals["x"] + x)

    assert [keep(rnnx.tensor([float(n)])).item() for n in range(1, 6)] == [1, 3, 6, 10, 15]
    assert [t.item() for t in kept] == [2, 4]


class Stateful(nn.Module):
    gain = 1

    def __init__(self):
        self.total, self.factors, self.calls = rnnx.zeros(1), [1], 0

    def forward(self, x, count=False):
        self.total = self.total + x * self.gain * self.factors[0]
        self.calls += count
        return self.total


def test_a_modules_attributes_are_read_and_set_as_by_the_plain_function(cpu, monkeypatch):
    module, one = Stateful(), np.ones(1)
    run, runs = counted(module)
    assert [run(one).item() for _ in range(4)] == [1, 2, 3, 4] and len(runs) == 2
    module.factors, module.total = module.factors, rnnx.zeros(1)
    assert run(one).item() == module.total.item() == 1 and len(runs) == 2
    module.factors[0] = 2
    assert run(one).item() == 3
    monkeypatch.setattr(Stateful, "gain", 10)
    assert run(one).item() == 23
    run(one, True), run(one, True), run(one, True)
    assert module.calls == 3


def test_gradients_made_and_spent_by_separate_functions(cpu):
    results = []
    for wrap in (lambda function: function, rnnx.capture):
        rnnx.manual_seed(0)
        model = small_model()
        sgd = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        accumulate = wrap(lambda x, model=model: model(x)[0].sum().backward())
        clip, step = wrap(lambda model=model: optim.clip_grad_norm_(model.parameters(), 1)), wrap(sgd.step)
        for _ in range(3):
            sgd.zero_grad()
            accumulate(X), accumulate(X[::-1]), clip(), step()
        results.append([(p, p.grad) for p in model.parameters()])
    assert_close(*results, 0)


def test_an_argument_gets_its_gradient(cpu):
    run = rnnx.capture(lambda x: (x * x).sum().backward())
    for value in (1.0, 2.0):
        leaf, source = rnnx.tensor([value], requires_grad=True), rnnx.tensor([value], requires_grad=True)
        run(leaf), run(leaf), run(leaf)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run(source * 3)
        assert (leaf.grad.item(), source.grad.item()) == (6 * value, 18 * value)


def _reads(model, x):
    y = model(x)[0].detach()
    return y * y.sum().item()


def _chooses(model, x):
    return x[x > 0]


def _has_a_graph(model, x):
    return model(x)[0]


@pytest.mark.parametrize(
    "function, reason",
    [
        (_reads, r"reads a tensor's values, at .*\.item\(\)"),
        (_chooses, r"as for a boolean index or a size, at .*x\[x > 0\]"),
        (_has_a_graph, r"graph is still alive, at .*return model\(x\)"),
    ],
)
def test_a_function_that_cannot_be_replayed_runs_plainly_and_warns_once(cpu, function, reason):
    model, captured = small_model(), rnnx.capture(function)
    with pytest.warns(UserWarning, match=reason) as caught:
        for x in (X, -X, X[:3]):
            assert_close(y := captured(model, x), function(model, rnnx.tensor(x)), 0)
    assert len(caught) == 1 and y.requires_grad == (function is _has_a_graph)
    assert_close(captured(model.to("numpy"), X), rnnx.capture(function)(model, X), 0)  # in silence


def test_a_rate_that_the_function_changes_is_not_lost(cpu):
    sgd = optim.SGD(small_model().parameters(), lr=1)
    halve = rnnx.capture(lambda: setattr(sgd, "lr", sgd.lr / 2))
    with pytest.warns(UserWarning, match="optimiser's settings"):
        halve(), halve(), halve()
    assert sgd.lr == 1 / 8


def test_a_change_to_a_dict_among_the_arguments_is_not_lost(cpu):
    add, totals = rnnx.capture(lambda held, x: held.update(sum=held["sum"] + x)), {"sum": np.zeros(1)}
    with pytest.warns(UserWarning, match="a dict among its arguments"):
        for _ in range(3):
            add(totals, np.ones(1))
    assert totals["sum"].item() == 3


@pytest.mark.parametrize("first_call_shares", [False, True])
@pytest.mark.parametrize("kind", ["twice", "written outside", "read outside"])
def test_an_argument_that_is_reached_in_another_way_is_not_stale(cpu, kind, first_call_shares):
    shared = rnnx.zeros(1)
    functions = {
        "twice": lambda a, b: a.copy_(a + 1) * 0 + b,
        "written outside": lambda a, b: shared.copy_(shared + 1) * 0 + a,
        "read outside": lambda a, b: a.copy_(a + 1) * 0 + shared,
    }
    run = rnnx.capture(functions[kind])
    if not first_call_shares:
        run(rnnx.zeros(1), rnnx.zeros(1)), shared.copy_(0)
    with pytest.warns(UserWarning, match="in another way"):
        assert [run(shared, shared).item() for _ in range(3)] == [1, 2, 3]


def test_clipping_and_a_step_after_a_plain_backward_pass_are_replayed(cpu):
    weight = nn.Parameter([0.0])
    sgd = optim.SGD([weight], lr=1)
    finish, runs = counted(lambda: (optim.clip_grad_norm_(weight, 1), sgd.step()))
    for number in range(4):
        weight.grad = [-5.0]
        finish()
        assert (weight.item(), weight.grad.item()) == pytest.approx((number + 1, -1))
    assert len(runs) == 1
    sgd.param_groups = [{**sgd.param_groups[0], "lr": 10}]
    finish()
    assert weight.item() == pytest.approx(14, 1e-5)


def test_a_call_too_large_to_keep_runs_plainly_in_silence(cpu):
    run, runs = counted(lambda x: (x.expand(70_000_000) + 1)[0])
    assert [run(np.array([n], "f")).item() for n in (1, 2)] == [2, 3] and len(runs) == 2


def test_a_recordings_temporaries_share_memory(cpu):
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x

    run, x = rnnx.capture(chain), np.zeros(100_000, "f")
    assert [run(x + n).numpy().max() for n in range(2)] == [50, 51]
    assert 0 < sum(run.args[0]._entries[0].recording.buffer._workspaces.capacities) <= 4 * x.nbytes


class Decorated(nn.Linear):
    @rnnx.capture
    def doubled(self, x):
        return 2 * self(x)


@rnnx.no_grad()
def test_a_captured_function_may_be_a_method_and_follows_a_copy(cpu):
    layer = Decorated(3, 2)
    layer.fast = rnnx.capture(layer.forward)
    assert_close([layer.fast(X), layer.doubled(x=X)], [layer(X), 2 * layer(X)], 0)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.bias.copy_(5)
        assert_close([twin.fast(X), twin.doubled(x=X)], [twin(X), 2 * twin(X)], 0)


def test_threads_share_a_captured_function(replaying):
    model, barrier = small_model(), threading.Barrier(3)
    step = rnnx.capture(model.step)

    @rnnx.no_grad()
    def stream(number):
        barrier.wait()
        state = None
        for frame in normal(40, 2, 3, seed=number):
            state = step(frame, state)[1]
        return state

    with ThreadPoolExecutor(3) as threads:
        states = list(threads.map(stream, range(3)))
    assert_close(states, [model(normal(40, 2, 3, seed=number))[1] for number in range(3)], 1e-5)


def _growth(call, *marks):
    """Of the memory that Python and NumPy hold, which includes the pool of `cpu`, between numbers of calls."""
    tracemalloc.start()
    try:
        held = []
        for first, last in itertools.pairwise([0, *marks]):
            for number in range(first, last):
                call(number)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return np.diff(held)


@pytest.mark.slow
@pytest.mark.parametrize("count", [5_000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_memory_is_flat_over_many_replays(cpu, count):
    step = rnnx.capture(small_model().requires_grad_(False).remember().step)
    # A leak shows in every interval. A dict that was older than the tracing shows once, when it is made anew.
    assert np.median(_growth(lambda _: step(X[0]), *range(0, count + 1, count // 5))) < 2_000


@pytest.mark.slow
@pytest.mark.parametrize("count", [200, pytest.param(2_000, marks=pytest.mark.exhaustive)])
def test_memory_is_flat_over_many_shapes(cpu, monkeypatch, count):
    monkeypatch.setattr(thresholds, "MAX_KEPT_LAUNCHES", 1024)  # a bound that so few shapes reach
    layer, x = nn.Linear(64, 512).requires_grad_(False), np.zeros((40, 64), "f")
    run, each = rnnx.capture(lambda x, other: (layer(x), other + 1)), 512 * 4 * len(x)

    def twice(n):  # a function that is never replayed stops recording, and so evicts next to nothing
        for _ in range(2):
            run(x, np.zeros((1 + n // 50, 1 + n % 50), "f"))

    (grown,) = _growth(twice, 100, count)
    assert grown < 40 * each


def test_call_or_replays_of_built_in_modules_replay_by_themselves(replaying, monkeypatch):
    model, cell = small_model(), nn.GRUCell(3, 4)
    calls = [lambda x: model.step(x[0], None, reset=x[0, :, 0] > 0), model, lambda x: cell(x[0])]
    want = [call(-X) for call in calls]
    with rnnx.no_grad():
        for call in calls * 2:
            call(X)
        with monkeypatch.context() as patched:
            patched.setattr(replaying, "matmul", None)
            assert_close([call(-X) for call in calls], want, 1e-6)
        model[1].weight.copy_(0), model[1].bias.copy_(2)
        assert (model(X)[0].numpy() == 2).all()
        assert rnnx.explain(model, X)
        assert_close([copy.deepcopy(model)(X), pickle.loads(pickle.dumps(model))(X)], [model(X)] * 2, 0)


def test_a_users_cell_is_traced_at_every_call_and_the_rest_is_replayed(replaying, monkeypatch):
    scale = [1.0]
    model = nn.Sequencer(nn.GRUCell(3, 4, activation=lambda v: v.tanh() * scale[0]))
    for scale[0] in (1.0, 0.5):
        want = model(-X)
        with rnnx.no_grad(), monkeypatch.context() as patched:
            model(X), model(X)
            patched.setattr(replaying, "run_loop", None)
            assert_close(model(-X), want, 1e-6)


def test_its_own_recordings_do_not_keep_a_model_alive(cpu):
    model = small_model()
    with rnnx.no_grad():
        assert all(flatten(model(X)) for _ in range(3))
    weight = weakref.ref(model[1].weight._array.storage)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_another_librarys_callback_of_the_collector_is_no_effect(cpu):
    phases, thresholds, layer = [], gc.get_threshold(), nn.GRU(X.shape[-1], 4).requires_grad_(False)
    gc.callbacks.append(callback := lambda phase, info: phases.append(phase))
    gc.set_threshold(3, 1000, 1000)
    try:
        run = rnnx.capture(layer)
        for _ in range(3):
            run(X)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert "stop" in phases and run.args[0].replays == 2
