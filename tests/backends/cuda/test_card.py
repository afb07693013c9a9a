"""When the host waits for a card, and which cards and processes it uses."""

import _thread
import threading
import time

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx.backends.thresholds import gpu as thresholds
from tests.backends.cuda.card_double import counts, machine
from tests.helpers import python
from tests.targets import CUDA_ALONE

pytestmark = [pytest.mark.double, pytest.mark.on("cuda")]
ON_THE_DOUBLE = "from tests.backends.cuda import card_double, doubles; doubles.install(); import rnnx\n"


def waits(action):
    before = counts["waits"]
    action()
    return counts["waits"] - before


@pytest.mark.on("cuda", CUDA_ALONE)
def test_a_training_step_never_waits_and_the_host_stays_out_of_the_loop(device):
    model = nn.Sequencer(nn.Embedding(9, 300), nn.LSTMCell(300, 60), nn.Linear(60, 9))
    adam, used = optim.Adam(model.parameters()), []
    for steps in (2, 20, 25, 30, 35, 45):
        before, tokens = dict(counts), np.arange(2 * steps).reshape(steps, 2) % 8 + 1
        adam.zero_grad()
        nn.cross_entropy(model(tokens, lengths=[steps, 1])[0], tokens).backward()
        optim.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        used.append({name: counts[name] - before[name] for name in counts})
    assert used[-2] == used[-1] and not any(step["waits"] for step in used[1:])


def test_a_large_batch_is_uploaded_without_a_wait(device):
    rnnx.synchronize()
    batch, uploaded = np.arange(17_000_001, dtype=np.int32), []
    assert waits(lambda: uploaded.append(device.upload(batch))) == 0
    assert np.array_equal(device.download(uploaded[0]), batch)


def test_uploads_wait_once_they_fill_their_room(device, monkeypatch):
    monkeypatch.setattr(thresholds, "CUDA_MAX_STAGED_BYTES", 1000)
    rnnx.synchronize()
    assert [waits(lambda: rnnx.tensor(np.ones(100, np.float32))) for _ in range(4)] == [0, 0, 1, 1]


@pytest.mark.parametrize("action", [rnnx.Tensor.numpy, lambda _: rnnx.synchronize(), lambda _: rnnx.tensor([1.0])])
def test_ctrl_c_ends_a_wait(device, monkeypatch, action):
    x = rnnx.tensor([1.0]) * 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(thresholds, "CUDA_MAX_STAGED_BYTES", 0)
        patch.setattr(machine, "busy_until", time.monotonic() + 20)
        threading.Timer(0.1, _thread.interrupt_main).start()
        action(x)
    assert x.item() == 2


def test_a_kernels_fault_ends_a_wait(device, monkeypatch):
    x = rnnx.ones(1)
    monkeypatch.setattr(machine, "fault", 700)
    with pytest.raises(rnnx.DeviceError, match="illegal memory access"):
        x.item()


RANK = """
import threading
from rnnx.backends.runtime import placement

card_double.machine.cards, placement.local_rank = 3, 2
x = rnnx.ones(3, device="cuda")
thread = threading.Thread(target=lambda: (x * 2).numpy())
thread.start(), thread.join()
print(x.device._spec, card_double.machine.contexts)
card_double.setDevice(1)  # as another library would
print(x.sum().item(), card_double.getDevice())
"""


def test_a_rank_opens_only_its_own_card_and_leaves_anothers_choice_alone(device):
    result = python("-c", ON_THE_DOUBLE + RANK)
    assert result.stdout == "cuda:2 {2}\n3.0 1\n", result.stderr


FORK = """
from tests.forks import in_a_child

card_double.machine.cards = 2
in_a_child(lambda: rnnx.ones(3, device="cuda").numpy())
card_double.getDeviceCount()  # as another library would
in_a_child(lambda: rnnx.device("cuda"))
x = rnnx.ones(3, device="cuda")
in_a_child(lambda: None)
for action in (x.numpy, x.exp, x.device.synchronize, lambda: rnnx.device("cuda:1")):
    in_a_child(action)
print(x.sum().item())
"""


def test_a_forked_child_is_told_to_spawn_or_exits_with_its_status(device):
    result = python("-c", ON_THE_DOUBLE + FORK)
    assert result.stdout == "7 3 7 3 3 3 3 3.0\n", result.stderr
