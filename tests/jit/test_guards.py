"""A captured function gives the plain function's answer, whatever Python it reads or changes."""

import collections
import contextvars
import dataclasses
import operator
import os
import random
import threading
import time
import types
import warnings

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from tests.helpers import Runs, assert_close, normal

pytestmark = [pytest.mark.filterwarnings("error:.*cannot be replayed"), pytest.mark.on("cpu")]

X = normal(4, 2, 3)


class Plain:
    pass


class Slotted:
    __slots__ = ("beta",)


class SlottedModule(nn.Module):
    __slots__ = ("beta",)


class DotDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


@dataclasses.dataclass
class Fields:
    beta: object = None


class WithProperty:
    @property
    def beta(self):
        return self._beta

    @beta.setter
    def beta(self, value):
        self._beta = value


def _attribute(kind, spelling="{}.beta"):
    def link(value):
        holder = kind()
        holder.beta = value
        return holder, spelling, lambda new: setattr(holder, "beta", new)

    return link


def _item(make, key, spelling):
    def link(value):
        holder = make(value)
        return holder, spelling, lambda new: holder.__setitem__(key, new)

    return link


def _class_attribute(value):
    base = type("Base", (), {"beta": staticmethod(value)})
    return type("Derived", (base,), {})(), "{}.beta", lambda new: setattr(base, "beta", staticmethod(new))


def _closure(value):
    def put(new):
        nonlocal value
        value = new

    return lambda: value, "{}()", put


def _default(value):
    def get(beta=value):
        return beta

    return get, "{}()", lambda new: setattr(get, "__defaults__", (new,))


def _keyword_default(value):
    def get(*, beta=value):
        return beta

    return get, "{}()", lambda new: get.__kwdefaults__.update(beta=new)


def _context_variable(value):
    (holder := contextvars.ContextVar("beta")).set(value)
    return holder, "{}.get()", holder.set


# Each takes a value, and gives what holds it, how code gets the value from that, and how it is replaced there.
LINKS = [
    *map(_attribute, (Plain, Slotted, DotDict, Fields, WithProperty, types.SimpleNamespace, threading.local)),
    *map(_attribute, (nn.Module, SlottedModule, lambda: types.ModuleType("settings"))),
    _attribute(Plain, "getattr({}, 'be' + 'ta'.lower())"),
    _attribute(Plain, "vars({})['beta']"),
    _attribute(Plain, "operator.attrgetter('beta')({})"),
    _item(lambda value: {"beta": value}, "beta", "{}['beta']"),
    _item(lambda value: {"beta": value}, "beta", "{}.get('beta', 0)"),
    _item(lambda value: {"beta": value}, "beta", "[*{}.values()][0]"),
    _item(lambda value: {"beta": value}, "beta", "(lambda beta: beta)(**{})"),
    _item(lambda value: collections.OrderedDict(beta=value), "beta", "dict({})['beta']"),
    _item(lambda value: collections.ChainMap({"beta": value}), "beta", "{}['beta']"),
    _item(lambda value: [0, value], 1, "{}[-1]"),
    _item(lambda value: [0, value], 1, "{}[1:][0]"),
    _item(lambda value: [0, value], 1, "[item for item in {}][1]"),
    _item(lambda value: [value], 0, "next(reversed({}))"),
    _item(lambda value: collections.deque([value]), 0, "{}[0]"),
    _class_attribute,
    _closure,
    _default,
    _keyword_default,
    _context_variable,
]
# Each takes a number, and gives what holds it, how it goes into a computation on x, and how it is changed in place.
LEAVES = [
    lambda n: (n, "x * {}", None),
    lambda n: (float(n), "x + np.exp({} / 100)", None),
    lambda n: (n, "(x if {} % 2 else -x)", None),
    lambda n: (t := rnnx.tensor(float(n)), "x * {}", t.copy_),
    lambda n: (a := np.full(3, n, "f"), "x * {}", a.fill),
    lambda n: (a := np.full(20_000, n, "f"), "x * rnnx.tensor({})[-3:]", lambda new: a[-1:].fill(new)),
    lambda n: (a := np.full((2, 3), n, "f"), "x * {}.T[2, 1].item()", a.fill),
    lambda n: (a := np.full(3, n, "f"), "x * float(np.sum({}))", a.fill),
    lambda n: (items := [[n]], "x * rnnx.tensor({})", lambda new: items[0].__setitem__(0, new)),
    lambda n: (items := [0] * n, "x * len({})", items.append),
    lambda n: (members := {n}, "x * sum({})", members.add),
]


class Route:
    """From a global, through a few holders, to a number."""

    def __init__(self, rng, scope, name):
        self._links, self._leaf = rng.choices(LINKS, k=rng.randrange(4)), rng.choice(LEAVES)
        self._setters = [lambda new: scope.update({name: new}), *[None] * (len(self._links) + 1)]
        self.source = self.rebuild(0, 1).format(name)

    def rebuild(self, depth, number):
        """Replaces all that lies under one holder."""
        value, use, self._setters[-1] = self._leaf(number)
        for level in reversed(range(depth, len(self._links))):
            value, spelling, self._setters[level + 1] = self._links[level](value)
            use = use.format(spelling)
        self._setters[depth](value)
        return use

    def change(self, rng):
        depth, number = rng.randrange(len(self._setters)), rng.randrange(2, 50)
        if depth < len(self._setters) - 1:
            self.rebuild(depth, number)
        elif self._setters[-1] is not None:
            self._setters[-1](number)


@pytest.mark.slow(keep=35)
@pytest.mark.parametrize("seed", range(200))
def test_state_that_is_read_by_any_route_may_change_between_calls(device, seed):
    rng, runs = random.Random(seed), Runs()
    scope = {"np": np, "rnnx": rnnx, "operator": operator, "runs": runs}
    routes = [Route(rng, scope, f"state{number}") for number in range(rng.randint(1, 3))]
    source = f"lambda x: runs.add() or [{', '.join(route.source for route in routes)}]"
    plain = eval(source, scope)
    captured, x = rnnx.capture(plain), rnnx.tensor(X)
    for _ in range(8):
        assert_close(captured(x), want := plain(x), 0)
        before = len(runs)
        assert_close(captured(x), want, 0)
        assert len(runs) == before, f"{source} is not replayed"
        rng.choice(routes).change(rng)


def _unusual_reads():
    array, table, weight, settings = np.ones(4), {"a": 1}, nn.Parameter([1.0], False), types.SimpleNamespace(a=1)
    values = table.values()
    return {
        "an array's shape": (lambda: len(array), lambda: array.resize(2, 2)),
        "a dict's view": (lambda: sum(values), lambda: table.update(a=2)),
        "a comparison": (lambda: settings == types.SimpleNamespace(a=1), lambda: setattr(settings, "a", 2)),
        "requires_grad": (lambda: weight.requires_grad, weight.requires_grad_),
    }


@pytest.mark.parametrize("kind", _unusual_reads())
def test_what_compiled_code_reads_for_it_is_guarded(device, kind):
    read, change = _unusual_reads()[kind]
    scaled = rnnx.capture(lambda x: x * read())
    scaled(X), scaled(X), change()
    assert_close(scaled(X), X * read())


def test_rnnxs_own_scopes_do_not_stop_a_replay(device):
    def doubled(x):
        runs.add()
        with rnnx.no_grad(), rnnx.use(device):
            return x * 2

    captured, runs = rnnx.capture(doubled), Runs()
    assert_close([captured(X) for _ in range(3)], [2 * X] * 3)
    assert len(runs) == 1


def test_what_a_function_does_not_read_may_change_freely(device):
    run, module, runs = {"temperature": 2, "episodes": []}, nn.Module(), Runs()
    module.settings = types.SimpleNamespace(beta=3, step=0, run=run)
    module.run = run
    scaled = rnnx.capture(
        lambda x: runs.add() or x * run["temperature"] * module.settings.beta * module.run["temperature"]
    )
    for module.settings.step in range(5):
        run["episodes"].append(0)
        assert_close(scaled(X), 12 * X)
    assert len(runs) == 1


def test_an_update_trains_the_model_that_its_globals_name_now(device):
    scope = {"nn": nn}
    exec("def update(x):\n sgd.zero_grad()\n model(x).square().mean().backward()\n sgd.step()", scope)
    update = rnnx.capture(scope["update"])
    for dtype in ("float32", "float32", "float64"):
        weights = []
        for function in (update, scope["update"]):
            rnnx.manual_seed(0)
            model = nn.Linear(3, 2, dtype=dtype)
            scope.update(model=model, sgd=optim.SGD(model.parameters(), lr=0.1))
            for _ in range(3):
                function(X)
            weights.append(model.weight)
        assert_close(*weights, 0)


def test_a_cell_inside_a_captured_function_reads_its_settings_as_they_are_now(device):
    class Leaky(nn.Cell):
        def forward(self, x, h):
            return x + h * self.cfg.loss.beta * self.table[-3:]

    cell = Leaky(3)
    cell.cfg, cell.table = types.SimpleNamespace(loss=Fields(0.5)), np.ones(20_000, "f")
    model = nn.Sequencer(cell)
    captured = rnnx.capture(model)
    for change in (int, lambda: setattr(cell.cfg.loss, "beta", 0.25), lambda: cell.table[-1:].fill(2)):
        change()
        assert_close([captured(X), captured(X)], [model(X)] * 2, 0)


@pytest.mark.parametrize("is_refilled", [True, False])
def test_each_batch_in_a_dataclass_is_read(device, is_refilled):
    double, batch = rnnx.capture(lambda batch: rnnx.tensor(batch.beta) * 2), Fields(np.zeros(3, "f"))
    with pytest.warns(UserWarning, match="beta.* keeps changing|batch keeps changing .it is the Fields") as caught:
        for number in range(20):
            batch = batch if is_refilled else Fields(batch.beta.copy())
            batch.beta[:] = number
            assert double(batch).tolist() == [2 * number] * 3
    assert len(caught) == 1


def test_a_number_that_keeps_changing_is_named_once_and_replayed_when_it_settles(device):
    runs = Runs()
    scaled = rnnx.capture(lambda x: runs.add() or x * beta)
    with pytest.warns(UserWarning, match="beta, which it reads, keeps changing") as caught:
        for beta in [*range(30), *[1] * 2, *range(30, 60), *[0.5] * 200]:
            assert_close(scaled(X), X * beta)
    assert len(caught) == 1 and len(runs) < 130


STATE = None


def _streaming(x):
    global STATE
    STATE = x if STATE is None else STATE + x
    return STATE


def _keeping(kind):
    def make():
        holder = kind()
        holder.beta = 0
        return lambda x: setattr(holder, "beta", holder.beta + x) or holder.beta

    return make


EFFECTS = {
    "sets the global STATE": lambda: _streaming,
    "sets the attribute beta": _keeping(Plain),
    "sets the attribute beta,": _keeping(SlottedModule),
    "changes log": lambda: (log := []) or (lambda x: log.append(x) or sum(log)),
    "draws random numbers": lambda: lambda x: x * random.random(),
    "draws random numbers ": lambda: lambda x: x * np.random.rand(),
    "takes the next item": lambda: (numbers := iter(range(9))) and (lambda x: x * next(numbers)),
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_a_function_with_an_effect_runs_plainly_and_says_why(device, reason):
    def history(wrap):
        global STATE
        STATE = None
        random.seed(0), np.random.seed(0)
        function = wrap(EFFECTS[reason]())
        return [function(rnnx.tensor(x)) for x in X]

    with pytest.warns(UserWarning, match=f"because it {reason}.* test_guards.py|{reason}.*test_guards.py") as caught:
        assert_close(history(rnnx.capture), history(lambda function: function), 0)
    assert len(caught) == 1


def test_output_and_the_clock_are_not_skipped(device, capsys):
    talking, timed = (
        rnnx.capture(lambda x: print("call") or x + 1),
        rnnx.capture(lambda x: (x + 1, time.perf_counter())),
    )
    with pytest.warns(UserWarning, match="calls print"):
        talking(X), talking(X), talking(X), talking(X)
    with pytest.warns(UserWarning, match="calls time.perf_counter"):
        assert len({timed(X)[1] for _ in range(4)}) == 4
    assert capsys.readouterr().out.count("call") == 4


def test_a_variable_of_the_environment_is_guarded(device, monkeypatch):
    scaled = rnnx.capture(lambda x: x * float(os.environ.get("GAIN", 1)))
    assert_close([scaled(X), scaled(X)], [X, X])
    monkeypatch.setenv("GAIN", "3")
    assert_close(scaled(X), 3 * X)


def test_an_array_too_large_to_compare_runs_plainly_unless_only_a_part_is_read(device):
    table = np.zeros((1_000_000, 3), "f")
    part, whole = rnnx.capture(lambda x: x + table[5]), rnnx.capture(lambda x: x + table.max().item())
    with pytest.warns(UserWarning, match="table, which has too many bytes") as caught:
        for table[5] in (1, 1, 2):
            assert_close([part(X), whole(X)], [X + table[5]] * 2)
    assert len(caught) == 1


def test_a_change_to_an_argument_spares_what_another_thread_adds(device):
    def add(held):
        other.start(), other.join()
        held["items"].append(held["x"] + 1)
        held["sum"] = held["x"] + 2

    held = {"x": (x := np.zeros(1)), "items": [x]}
    other = threading.Thread(target=lambda: held.update(theirs=held["items"].append(None)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rnnx.capture(add)(held)
    assert held["x"] is held["items"][0] is x and "theirs" in held
    assert (held["items"][1], held["items"][2].item(), held["sum"].item()) == (None, 1, 2)


@pytest.mark.parametrize("scope", [rnnx.no_grad, lambda: rnnx.use("cpu")], ids=["no_grad", "use"])
def test_a_function_with_one_of_our_scopes_is_replayed(device, scope):
    runs = Runs()

    @rnnx.capture
    def step(x):
        runs.add()
        with scope():
            return x + 1

    for shift in range(12):
        assert_close(step(X + shift), X + shift + 1)
    assert len(runs) <= 2


def test_an_attribute_that_a_format_string_reads_is_never_stale(device):
    settings = Plain()
    step = rnnx.capture(lambda x: x * float("{.beta:.1f}".format(settings)))  # noqa: UP032
    with pytest.warns(Warning, match="str.format"):
        for settings.beta in (1, 1, 1, 1, 2):
            assert_close(step(X), X * settings.beta)
