"""Ctrl-C at any moment leaves a process in which the next call works."""

import pytest

from tests.helpers import python

# In a process of its own, since pytest would take a stray interrupt for the user's.
INTERRUPTED = """
import faulthandler, random, signal, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import rnnx
from rnnx import nn, optim
from rnnx._core.context import context
from rnnx._engine import dispatch
from rnnx.backends.runtime import recording
from rnnx.backends import registry

faulthandler.dump_traceback_later(100, exit=True)
kind, count = sys.argv[1], int(sys.argv[2])


class Leaky(nn.Cell):
    def forward(self, x, h):
        return x.tanh() + h * gain


model = nn.Sequencer(nn.GRU(3, 4), Leaky(4), nn.Linear(4, 3))
model.steps = nn.Parameter([0.0])
groups = [{"params": model[0].parameters()}, {"params": [*model[2].parameters(), model.steps]}]
adam, x, gain = optim.Adam(groups, lr=2**-10, eps=0), np.ones((3, 2, 3), "f"), 0.5
schedule = optim.lr_scheduler.StepLR(adam, 10**9)


def update(x):
    adam.zero_grad()
    (model(x)[0].square().mean() - model.steps.sum()).backward()
    adam.step()
    schedule.step()


def stream(step):
    with rnnx.no_grad(), rnnx.use("cpu"):
        return step(x[0])[0]


def recording_anew():
    rnnx.capture(update)(x)


captured_update, captured_step = rnnx.capture(update), rnnx.capture(model.step)
call, seconds = {
    "update": (lambda: captured_update(x), 3e-4),
    "stream": (lambda: stream(captured_step), 1e-4),
    "plain update": (lambda: update(x), 2e-3),
    "plain stream": (lambda: stream(model.step), 5e-4),
    "recording": (recording_anew, 2e-2),
}[kind]
for _ in range(3):
    call(), update(x)

for number in (signal.SIGINT, signal.SIGALRM):  # a shell has its background jobs ignore the first
    signal.signal(number, signal.default_int_handler)
sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.05)  # Python drops one that lands in a finalizer
rng = random.Random(0)
for _ in range(count):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, seconds))
        while True:
            call()
    except KeyboardInterrupt:
        pass
    assert context.grad_enabled and context.cell is None and recording.active.recorder is None
    assert registry.chosen() is None and sys.gettrace() is None and not dispatch.options.recompute
    assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    (steps,) = {state["step"] for state in adam._state.values()}
    assert round(model.steps.item() * 2**10) == steps  # a constant gradient moves it by the rate in each step
    assert schedule.last_epoch + 1 == schedule._step_count

with ThreadPoolExecutor(1) as other:  # which would wait for a lock that was left held
    other.submit(captured_update, x).result()
    np.testing.assert_allclose(other.submit(stream, captured_step).result(), model(x)[0][0].detach(), atol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    "kind, count",
    [("update", 3000), ("stream", 5000), ("plain update", 1000), ("plain stream", 3000), ("recording", 300)],
)
def test_thousands_of_interrupts(device, kind, count):
    done = python("-c", INTERRUPTED, kind, count, RNNX_BACKEND="cpu")
    assert done.returncode == 0, done.stderr
