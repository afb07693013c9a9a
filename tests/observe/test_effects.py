"""A cell's effects on Python happen at every step, and rnnx takes back no write but the traced code's own."""

import array
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import heapq
import io
import itertools
import logging
import operator
import os
import pickle
import queue
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._compiler.frontend import tracing
from tests.helpers import assert_close, normal, paths

STEPS = 7
X = normal(STEPS, 2, 1)


class Running(nn.Cell):
    """Runs `action(self)` in each step."""

    def __init__(self, action, **attributes):
        super().__init__(state_size=1)
        self.action = action
        vars(self).update(attributes)

    def forward(self, x, h):
        self.action(self)
        return x + h


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class DotDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


def count(box):
    box.count += 1


def add_to(items):
    items += [0]


def add_one(values):
    values += 1


def last(values):
    return values[-1]


def count_last(values):
    values[-1] += 1


def count_key(counts):
    counts["a"] += 1


def forgiving(items):
    with contextlib.suppress(Exception):
        items.append(0)


def thread_local():
    box = threading.local()
    box.count = 0
    return box


# What is changed, how, and how often that has happened.
EFFECTS = {
    "slot": (Slotted, count, operator.attrgetter("count")),
    "dict with attributes": (lambda: DotDict(count=0), count, operator.attrgetter("count")),
    "thread-local": (thread_local, count, operator.attrgetter("count")),
    "through a proxy": (lambda: Running(id, count=0), lambda m: count(weakref.proxy(m)), operator.attrgetter("count")),
    "vars": (lambda: types.SimpleNamespace(a=0), lambda box: count_key(vars(box)), operator.attrgetter("a")),
    "queue": (queue.Queue, lambda q: q.put(0), queue.Queue.qsize),
    "simple queue": (queue.SimpleQueue, lambda q: q.put(0), queue.SimpleQueue.qsize),
    "item of a long list": (lambda: [0] * 1000, count_last, last),
    "item of a large array": (lambda: np.zeros(100_000), count_last, last),
    "view of an array": (lambda: np.zeros(5), lambda a: add_one(a.reshape(1, 5)[0, 3:]), last),
    "out": (lambda: np.zeros(1), lambda a: np.add(a, 1, out=a), last),
    "positional out": (lambda: np.zeros(1), lambda a: np.add(a, 1, a), last),
    "copyto": (lambda: np.zeros(1), lambda a: np.copyto(a, a + 1), last),
    "at": (lambda: np.zeros(1), lambda a: np.add.at(a, 0, 1), last),
    "array.array": (lambda: array.array("i", [0]), count_last, last),
    "bytearray": (lambda: bytearray(1), count_last, last),
    "+=": (list, add_to, len),
    "operator": (list, lambda items: operator.iadd(items, [0]), len),
    "map": (list, lambda items: list(map(items.append, [0])), len),
    "partial": (list, lambda items: functools.partial(list.append, items)(0), len),
    "heap": (list, lambda items: heapq.heappush(items, 0), len),
    "under a handler": (list, forgiving, len),
    "found by a call": (
        lambda: {"a": []},
        lambda held: next(iter(held.values())).append(0),
        lambda held: len(held["a"]),
    ),
    "Counter": (collections.Counter, count_key, operator.itemgetter("a")),
    "defaultdict": (lambda: collections.defaultdict(int), lambda d: d[len(d)], len),
    "set": (set, lambda members: members.add(len(members)), len),
    "print": (io.StringIO, lambda file: print(end="a", file=file), io.StringIO.tell),
    "file": (io.StringIO, lambda file: file.write("a"), io.StringIO.tell),
    "generator": (lambda: (n for n in itertools.count()), next, next),
    "iterator in zip": (itertools.count, lambda numbers: list(zip([0], numbers, strict=False)), next),
}


@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("kind", EFFECTS)
def test_an_effect_happens_once_for_each_step(device, kind):
    make, change, tally = EFFECTS[kind]
    target = make()
    model = nn.Sequencer(Running(lambda m: change(target)))
    with pytest.warns(UserWarning, match=r"step by step.*test_effects.py:\d+"):
        for _ in range(3):
            assert_close(model(X)[0], X.cumsum(0))
    assert tally(target) == 3 * STEPS


@pytest.mark.parametrize(
    "source",
    [
        time.time,
        lambda: os.urandom(1),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().randrange(5),
        lambda: np.random.seed(0),
    ],
)
def test_what_differs_at_each_step_is_not_fused(source):
    assert paths(nn.Sequencer(Running(lambda m: source())), X) == ["stepwise"]


def test_a_log_gets_a_record_for_each_step_once_it_is_on(caplog):
    logger = logging.getLogger("a cell's")
    model = nn.Sequencer(Running(lambda m: logger.debug("step")))
    model(X), model(X)
    with caplog.at_level(logging.DEBUG, logger.name), pytest.warns(UserWarning, match="step by step"):
        model(X)
    assert len(caplog.records) == STEPS


@dataclasses.dataclass
class Settings:
    sizes: list = dataclasses.field(default_factory=lambda: [[1]])

    @functools.cached_property
    def total(self):
        return len(self.sizes)


@contextlib.contextmanager
def nested(m):
    m.depth += 1
    yield
    m.depth -= 1


def with_own_objects(m, **options):
    items, table, numbers, total = [], {}, np.zeros(3), 0

    def add(n):
        nonlocal total
        total += n
        items.append(n)

    list(map(add, range(3)))
    table.setdefault("a", []).extend(items)
    numbers[1:] += 1
    options.pop("absent", None)
    count(Slotted())
    copy.deepcopy(m.settings).sizes[0].append(2)
    dataclasses.replace(m.settings).sizes = sorted(items, key=lambda n: -n)
    nn.Dropout(0.1).eval()


def entering(m):
    with m.lock, nested(m):
        pass


def building(m):
    if not m.is_built:
        m.gain, m.is_built = nn.Parameter([1.0]), True


cached_eye = functools.cache(np.eye)
HARMLESS = {
    "its own objects": with_own_objects,
    "a lock, and a count that it puts back": entering,
    "a flag at the first call": building,
    "its own defaultdict": lambda m: collections.defaultdict(list)["a"].append(1),
    "a cached property": lambda m: m.settings.total,
    "a cached function": lambda m: cached_eye(3),
    "seeded generators": lambda m: (
        np.random.default_rng(1).random(),
        np.random.RandomState(1).rand(),
        random.Random(1).random(),
    ),
    "a warning": lambda m: warnings.warn("old", DeprecationWarning, stacklevel=1),
    "an import": lambda m: __import__("colorsys"),
    "text": lambda m: f"{m.depth:>3} {m.settings}".split(),
    "the environment": lambda m: os.environ.get("HOME"),
}


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize("kind", HARMLESS)
def test_what_does_not_outlast_a_step_is_no_effect(kind):
    cell = Running(HARMLESS[kind], settings=Settings(), lock=threading.Lock(), depth=0, is_built=False)
    for _ in range(2):
        assert_close(nn.Sequencer(cell)(X)[0], X.cumsum(0))
    assert paths(nn.Sequencer(cell), X) == ["fused"]


def logging_if(condition):
    return Running(lambda m: condition(m) and m.log.append(0), log=[], on=False, level=0.0, flags={}, mask=np.zeros(3))


@pytest.mark.parametrize(
    "condition, switch",
    [
        (lambda m: m.on, lambda m: setattr(m, "on", True)),
        (lambda m: m.level > 1, lambda m: setattr(m, "level", 2.0)),
        (lambda m: "log" in m.flags, lambda m: m.flags.update(log=1)),
        (lambda m: m.mask.any(), lambda m: m.mask.fill(1)),
        (lambda m: not m.training, nn.Module.eval),
        (lambda m: hasattr(m, "verbose"), lambda m: setattr(m, "verbose", None)),
        (lambda m: False, lambda m: setattr(m, "action", lambda m: m.log.append(0))),
    ],
)
def test_an_effect_that_is_switched_on_later_is_noticed(condition, switch):
    model = nn.Sequencer(cell := logging_if(condition))
    model(X), model(X), switch(cell)
    with pytest.warns(UserWarning, match="changes log"):
        model(X)
    assert len(cell.log) == STEPS


def test_an_effect_of_a_member_that_is_replaced_is_noticed():
    class Outer(nn.Cell):
        def forward(self, x, h):
            return self.layers(x + h)

    model, log = nn.Sequencer(cell := Outer(1)), []
    cell.layers = nn.Sequential(nn.RNNCell(1, 1))
    model(X), model(X)
    cell.layers[0].activation = lambda v: log.append(0) or v
    with pytest.warns(UserWarning, match="changes log"):
        model(X)
    assert len(log) == STEPS


def test_a_cell_without_effects_is_followed_only_once(monkeypatch):
    class Annealed(nn.Cell):
        def forward(self, x, h, context):
            return x + h * self.rate + self.memory + context["bias"]

    followed, observed, model = [], tracing.observed, nn.Sequencer(cell := Annealed(1))
    monkeypatch.setattr(tracing, "observed", lambda *arguments: followed.append(0) or observed(*arguments))
    for cell.rate in (1.0, 0.5, 0.0):
        cell.memory = rnnx.zeros(2, 1)
        y, _ = model(X, context={"bias": np.zeros((2, 1))})
    assert_close(y, X)
    assert len(followed) == 1


def test_guards_neither_keep_a_cell_alive_nor_go_into_its_copies():
    def make():
        cell = Running(lambda m: cell.state_size)
        nn.Sequencer(cell)(X)
        return weakref.ref(cell)

    alive = make()
    gc.collect()
    assert alive() is None
    cell = Running(id)
    before = pickle.dumps(cell)
    nn.Sequencer(cell)(X)
    assert pickle.dumps(cell) == before


@contextlib.contextmanager
def beside(write):
    """Another thread calls `write(n)` for n = 0, 1, 2... Gives a list that then holds how often it did."""
    stop, total, interval = threading.Event(), [], sys.getswitchinterval()

    def work():
        for number in itertools.count():
            if stop.wait(1e-5):
                return total.append(number)
            write(number)

    thread = threading.Thread(target=work)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield total
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("calls", [500, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_another_threads_writes_to_what_a_cell_reads_all_stay(calls):
    run, box, array, variable, lost = {"temperature": 1, "episodes": []}, Slotted(), np.zeros(1), 0, []

    class Reader(nn.Cell):
        tau = 0

        def forward(self, x, h):
            return x * run["temperature"] + h * min(1, 1 + self.tau + box.count + variable + array[0].item())

    def write(number):
        nonlocal variable
        if (cell.tau, box.count, variable, array[0]) != (number,) * 4:
            lost.append(number)
        cell.tau = box.count = variable = array[0] = number + 1
        run["episodes"].append(number)

    model = nn.Sequencer(cell := Reader(1))
    with beside(write) as total:
        for call in range(calls):
            assert_close(model(X[:2])[0], X[:2].cumsum(0))
            if not call % 50:
                assert paths(model, X) == ["fused"]
    assert not lost and run["episodes"] == list(range(*total)) and total[0] > calls / 10


def test_explain_takes_back_its_own_writes_and_no_other_threads():
    def meddle():
        model.tau = 5
        log.append("theirs")
        model.theirs.add_(1)

    class Model(nn.Module):
        def forward(self, x):
            self.calls += 1
            log.append("ours")
            self.ours.add_(1)
            meddler.start(), meddler.join()
            return self.layer(x)

    model, log, meddler = Model(), [], threading.Thread(target=meddle)
    model.layer, model.calls, model.tau = nn.GRU(1, 2).remember(), 0, 1
    model.register_buffer("ours", rnnx.zeros(1)), model.register_buffer("theirs", rnnx.zeros(1))
    assert paths(model, X) == ["fused"]
    assert (model.calls, model.tau, log, model.ours.item(), model.theirs.item()) == (0, 5, ["theirs"], 0, 1)
    assert model.layer._memory is None


def test_a_finalizer_or_a_signals_handler_in_the_middle_of_a_trace_is_no_part_of_it():
    class Cycle:
        pass

    def collecting(m):
        for _ in range(2000):
            cycle = []
            cycle.append(cycle)
        while not ran:
            pass

    ran, finalized, garbage = [], [], Cycle()
    garbage.itself, kept = garbage, weakref.ref(garbage, lambda _: finalized.append(0))
    model, previous = nn.Sequencer(Running(collecting)), signal.signal(signal.SIGALRM, lambda *_: ran.append(0))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        del garbage
        model(X)
    finally:
        signal.signal(signal.SIGALRM, previous)
    gc.collect()
    assert (ran, finalized, kept()) == ([0], [0], None)


def test_a_trace_function_is_put_back():
    def other(frame, event, value):
        return None

    previous = sys.gettrace()
    sys.settrace(other)
    try:
        assert paths(nn.Sequencer(Running(id), Running(print)), X) == ["fused", "stepwise"]
        assert sys.gettrace() is other
    finally:
        sys.settrace(previous)


def test_an_effect_after_hundreds_of_names_is_noticed():
    source = "def action(m):\n" + "".join(f"    if not m.log: m.name{n}\n" for n in range(300)) + "    m.box.count += 1"
    exec(source, scope := {})
    cell = Running(scope["action"], log=[0], box=Slotted())
    with pytest.warns(UserWarning, match="sets the attribute count"):
        nn.Sequencer(cell)(X)
    assert cell.box.count == STEPS
