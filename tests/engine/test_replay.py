"""A call that comes again skips its planning, and a built-in cell its trace. Neither may change a result."""

import gc
import threading
import weakref

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx._compiler.frontend import tracing
from rnnx._core.context import context, setting
from rnnx._engine import fused
from rnnx.backends.codegen.cpu.matmul import CpuMatmul
from rnnx.backends.runtime import recording
from tests.helpers import assert_close, flatten, gradients, normal, stepwise, weighted_sum, with_core


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or function(*arguments))
    return calls


def both_ways(program):
    """Its results, which must be the same bits with command buffers and without."""
    rnnx.manual_seed(0)
    with setting(context, "replays", False):
        want = program()
    rnnx.manual_seed(0)
    assert_close(program(), want, 0)


@pytest.mark.parametrize("options", with_core([{"num_layers": 2}, {"bidirectional": True}], [{"num_layers": 2}]))
def test_training_on_new_data_with_changing_weights(device, monkeypatch, options):
    planned = counted(monkeypatch, fused, "run")

    def program():
        layer, state, results = nn.LSTM(3, 4, **options), None, []
        sgd, data = optim.SGD(layer.parameters(), lr=0.1), rnnx.tensor(normal(40, 2, 3), requires_grad=True)
        for number, x in enumerate(data.split(5)):
            if number == 4:
                planned.clear()
            sgd.zero_grad()
            y, state = layer(x, nn.detach_state(state))
            weighted_sum(y).backward()
            sgd.step()
            results.append([y, state, [weight.grad for weight in layer.parameters()]])
        return results, data.grad

    both_ways(program)
    assert not planned or not device._can_replay or device.backend == "cuda"  # whose libraries are no launches


def test_many_calls_before_one_backward_pass_whose_seeds_differ(device):
    def program():
        layer, x, results = nn.LSTM(3, 4), rnnx.tensor(normal(6, 2, 3), requires_grad=True), []
        for kept in (slice(None), slice(1), slice(1, None), slice(None)):
            state, outputs = None, []
            for frame in x:
                y, state = layer.step(frame, state)
                outputs.append(y)
            results.append(gradients([outputs, state][kept], [x, *layer.parameters()]))
        return results

    both_ways(program)


def test_arguments_that_share_memory_at_first_and_not_later(device):
    def program():
        layer, results = nn.LSTM(3, 4), []
        h, c = (rnnx.tensor(normal(1, 2, 4, seed=seed), requires_grad=True) for seed in (0, 1))
        for state in [(h, h)] * 3 + [(h, c)] * 3:
            outputs = layer(normal(5, 2, 3), state)
            results.append([outputs, gradients(outputs, [h, c])])
        return results

    both_ways(program)


def test_what_changes_between_calls_is_noticed(device):
    layer, x = nn.LSTM(3, 4), normal(5, 2, 3)
    changes = [
        lambda: None,
        lambda: setattr(layer, "weight_hh_l0", nn.Parameter(normal(16, 4))),
        lambda: layer.bias_ih_l0.copy_(1),
        lambda: layer.weight_ih_l0.requires_grad_(False),
        lambda: setattr(layer, "bias_hh_l0", layer.bias_ih_l0),
        lambda: setattr(layer.eval(), "zoneout", 0.25),
        lambda: setattr(layer, "zoneout", 0.5),
    ]
    for change in changes:
        change()
        with stepwise():
            want = [layer(x), gradients(layer(x), list(layer.parameters()))]
        for _ in range(3):
            assert_close([layer(x), gradients(layer(x), list(layer.parameters()))], want)


def test_an_id_that_a_cell_computes_is_checked_at_every_call(device):
    class Reader(nn.Cell):
        def __init__(self):
            super().__init__(state_size=4)
            self.table = nn.Embedding(2, 4)

        def forward(self, x, h):
            return (h + self.table(x.argmax(-1))).tanh()

    model, x = nn.Sequencer(Reader()), np.eye(3, dtype="f")
    for _ in range(3):
        model(x[None, [0, 1]])[0].numpy()
    with pytest.raises(IndexError, match="got 2"):
        model(x[None, [0, 2]])[0].numpy()


def test_a_graph_is_used_twice_and_a_written_weight_is_refused(device):
    layer, x = nn.LSTM(3, 4), normal(5, 2, 3)
    want = gradients(layer(x), list(layer.parameters()))
    for _ in range(3):
        outputs = layer(x)
        outputs[0].sum().backward(retain_graph=True)
        assert_close(gradients(outputs, list(layer.parameters())), want, 0)
    y = layer(x)[0]
    layer.weight_hh_l0.copy_(0)
    with pytest.raises(RuntimeError, match="written in place"):
        y.sum().backward()


@pytest.mark.on("cpu")
def test_threads_share_a_command_buffer(device):
    layer, inputs, results = nn.LSTM(3, 64), [normal(50, 16, 3, seed=seed) for seed in range(3)], {}
    want = [layer(x)[0] for x in inputs]

    def work(number):
        results[number] = [layer(inputs[number])[0] for _ in range(20)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for number, y in enumerate(want):
        assert_close(results[number], [y] * 20, 0)


def test_nothing_that_is_kept_holds_a_model_or_its_data(device):
    layer, x = nn.LSTM(3, 4), rnnx.tensor(normal(5, 2, 3))
    for _ in range(3):
        y = layer(x)[0]
        y.sum().backward()
    data = [weakref.ref(tensor._array.storage) for tensor in (x, y)]
    del x, y
    assert not any(storage() for storage in data)
    weight = weakref.ref(layer.weight_hh_l0._array.storage)
    del layer
    gc.collect()
    assert weight() is None


def test_only_a_built_in_cell_that_draws_nothing_keeps_its_trace(monkeypatch):
    class Scaled(nn.GRUCell):
        def forward(self, x, h):
            return scale * super().forward(x, h)

    def traces(model):
        model(normal(5, 2, 3))
        calls.clear()
        outputs = model(normal(5, 2, 3))
        return len(calls), flatten(outputs)[0].numpy()

    calls, scale = counted(monkeypatch, tracing.Tracer, "traced"), 1
    assert traces(nn.GRU(3, 4, 2, layer_norm=True))[0] == traces(nn.Sequencer(nn.LSTMCell(3, 4)))[0] == 0
    for options in ({"recurrent_dropout": 0.5}, {"weight_dropout": 0.5}, {"activation": lambda x: scale * x}):
        assert traces(nn.GRU(3, 4, **options))[0] == 1
    model = nn.Sequencer(Scaled(3, 4))
    assert np.any(traces(model)[1])
    scale = 0
    assert not np.any(traces(model)[1])


@pytest.mark.on("cpu")
def test_weights_whose_packing_cannot_be_recorded_are_never_stale(device, monkeypatch):
    pack = CpuMatmul._pack
    monkeypatch.setattr(CpuMatmul, "_pack", lambda *args: recording.refuse("it is told to") or pack(*args))
    layer, x = nn.RNN(3, 4), rnnx.tensor(normal(5, 2, 3))
    for _ in range(5):
        with rnnx.no_grad():
            layer.weight_hh_l0.mul_(2)
        with stepwise():
            want = layer(x)
        assert_close(layer(x), want)


def test_results_that_share_no_part_of_the_graph_go_backward_in_turn(device):
    def program():
        model = nn.BiSequencer(nn.GRUCell(3, 4))
        for _ in range(4):
            y, (forwards, backwards) = model(normal(5, 2, 3))
            forwards.sum().backward()
            backwards.sum().backward()
            with pytest.raises(RuntimeError, match="has freed"):
                y.sum().backward()
        return [weight.grad for weight in model.parameters()]

    both_ways(program)


def test_a_write_spoils_only_the_results_that_depend_on_it(device):
    def program():
        model = nn.Sequencer(nn.GRUCell(3, 4), nn.Linear(4, 2))
        for _ in range(4):
            y, (h,) = model(normal(5, 2, 3))
            model[1].weight.copy_(0.5)
            h.sum().backward(retain_graph=True)
            with pytest.raises(RuntimeError, match="written in place"):
                y.sum().backward()
        return [weight.grad for weight in model[0].parameters()]

    both_ways(program)


def test_a_mistake_gets_the_same_message_each_time(device):
    for _ in range(3):
        with pytest.raises(TypeError, match=r"float64. Convert them with np.asarray"):
            nn.cross_entropy(rnnx.ones(4, 3), np.zeros(4))


def test_a_table_may_grow_while_the_launches_stay_the_same(device):
    """Each call has as many live steps, and more steps."""

    def program():
        model = nn.Sequencer(nn.BatchNorm1d(3), nn.GRUCell(3, 4))
        for lengths in ([20, 20], [21, 19], [22, 18], [23, 17], [39, 1]):
            model(normal(40, 2, 3), lengths=lengths)[0].square().sum().backward()
        return [weight.grad for weight in model.parameters()], model[0].running_var

    both_ways(program)
