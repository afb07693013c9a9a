"""Masks against their definition: each row equals its live segments, run alone and without any mask."""

import itertools

import numpy as np
import pytest

import rnnx
from examples.cells import CELLS
from rnnx import nn
from rnnx.nn._module.state import map_state
from tests.helpers import assert_close, fast_paths, flatten, gradients, normal, paths, stepwise


def one_direction(cell, x, state, live, cut_before, fresh):
    """One row, in the order in which the direction meets it. `cut_before` has an entry for after the end too."""
    outputs, state = [], None if fresh else state
    for t, x_t in enumerate(x):
        state = None if cut_before[t] else state
        if live[t]:
            state = cell(x_t[None], state)
        outputs.append(flatten(state)[0][0] if live[t] else rnnx.zeros(cell._widths[0]))
    zeros = cell._packed([rnnx.zeros(1, width) for width in cell._widths])
    return outputs, zeros if state is None or cut_before[-1] else state


def alone(levels, x, states, live, reset, zero):
    """`levels` has a list of one or two cells for each layer, and `states` one state for each cell."""
    steps, batch = live.shape
    rows, finals = [], [[] for _ in states]
    for b in range(batch):
        cuts = np.append(reset[:, b] & (np.arange(steps) > 0), False)
        cuts |= np.append(zero[:, b], False) | np.append(False, zero[:, b])
        alive, sequence, number = live[:, b] & ~zero[:, b], list(x[:, b]), itertools.count()
        for cells in levels:
            sides = []
            for order, cell in zip((1, -1), cells, strict=False):
                k = next(number)
                given, fresh = nn.select_state(states[k], [b]), order == 1 and reset[0, b]
                outputs, final = one_direction(cell, sequence[::order], given, alive[::order], cuts[::order], fresh)
                sides.append(outputs[::order])
                finals[k].append(flatten(final))
            sequence = [rnnx.cat(parts) for parts in zip(*sides, strict=True)]
        rows.append(rnnx.stack(sequence))
    return rnnx.stack(rows, 1), [[rnnx.cat(parts) for parts in zip(*own, strict=True)] for own in finals]


class Draw:
    """A random model, input and set of masks. A `standard` model has only what cuDNN has."""

    def __init__(self, seed, standard):
        self.standard = standard
        self.rng = rng = np.random.default_rng(seed)
        rnnx.manual_seed(seed)
        steps, batch, self.inputs, self.hidden = (int(rng.integers(*r)) for r in [(1, 8), (1, 9), (1, 6), (3, 21)])
        self.depth, self.sides = int(rng.integers(1, 3)), int(rng.integers(1, 3))
        self.common = {"batch_first": self.flip(), "mask_zero": self.flip(0.4)}
        (self.draw_users_cell if self.flip(0.3) and not standard else self.draw_layer)()

        self.live, self.reset, self.flags = np.ones((steps, batch), bool), np.zeros((steps, batch), bool), {}
        if self.flip():
            self.flags["lengths"] = rng.integers(0, steps + 1, batch)
            self.live &= np.arange(steps)[:, None] < self.flags["lengths"]
        if self.flip():
            mask = rng.random((steps, batch)) < 0.7
            self.live, self.flags["mask"] = self.live & mask, self.turned(mask)
        if self.flip():
            self.reset = rng.random((steps, batch)) < 0.25
            self.flags["reset"] = self.turned(self.reset).astype(int)
        blank = rng.random((steps, batch)) < 0.2 * self.common["mask_zero"]
        self.zero = blank & self.live
        x = np.where(self.live[..., None], normal(steps, batch, self.inputs, seed=seed), np.nan)
        self.x = rnnx.tensor(np.where(blank[..., None], 0, x), requires_grad=True)
        self.states = [
            cell._packed(
                [
                    rnnx.tensor(np.abs(normal(batch, n, seed=k + i)), requires_grad=True)
                    for i, n in enumerate(cell._widths)
                ]
            )
            for k, cell in enumerate(flatten(self.levels()))
        ]
        self.leaves = [self.x, *flatten(self.states), *self.model.parameters()]

    def flip(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def turned(self, value):
        if not self.common["batch_first"]:
            return value
        return value.transpose(0, 1) if isinstance(value, rnnx.Tensor) else value.T

    def draw_layer(self):
        kind = self.rng.choice([nn.LSTM, nn.GRU, nn.RNN])
        choices = {"layer_norm": True, "activation": "softsign", "recurrent_dropout": 0.3, "weight_dropout": 0.3}
        choices |= {"zoneout": 0.2, "dropout": 0.3, "bias": False}
        choices |= {nn.LSTM: {"peephole": True, "proj_size": 2}, nn.GRU: {"reset_after": False}, nn.RNN: {}}[kind]
        options = {name: value for name, value in choices.items() if self.flip(0.3)}
        if self.standard:
            options = {name: options[name] for name in options.keys() & {"dropout", "bias", "proj_size"}}
        self.model = kind(self.inputs, self.hidden, self.depth, bidirectional=self.sides == 2, **options, **self.common)

    def draw_users_cell(self):
        kind, widths = self.rng.choice(CELLS), [self.inputs, self.sides * self.hidden][: self.depth]
        cells = [kind(width, self.hidden) for width in widths]
        self.model = nn.Sequencer(*(map(nn.BiSequencer, cells) if self.sides == 2 else cells), **self.common)

    def levels(self):
        if isinstance(self.model, nn.Sequencer):
            return [[m.fwd, m.bwd] if self.sides == 2 else [m] for m in self.model]
        return [list(map(self.model._cell, self.model._suffixes(layer))) for layer in range(self.depth)]

    def run(self):
        """The outputs, and each cell's final state."""
        if isinstance(self.model, nn.Sequencer):
            state = list(zip(self.states[::2], self.states[1::2], strict=True)) if self.sides == 2 else self.states
            y, finals = self.model(self.turned(self.x), state, **self.flags)
        else:
            parts = [rnnx.stack(parts) for parts in zip(*map(flatten, self.states), strict=True)]
            y, state = self.model(self.turned(self.x), parts[0] if len(parts) == 1 else parts, **self.flags)
            finals = [map_state(lambda part, k=k: part[k], state) for k in range(len(self.states))]
        return self.turned(y), finals

    def results(self, run):
        rnnx.manual_seed(0)
        outputs = run()
        return [outputs, gradients(outputs, self.leaves)]


def check_draw(seed, standard=False):
    draw = Draw(seed, standard)
    for training in (True, False):
        draw.model.train(training)
        allowed = {"cudnn"} if standard and (draw.live & ~draw.zero).any() else fast_paths()
        assert set(paths(draw.model, draw.turned(draw.x), **draw.flags)) <= allowed
        fused = draw.results(draw.run)
        with stepwise(), rnnx.use("numpy"):
            twin = Draw(seed, standard)
            twin.model.train(training)
            assert_close(fused, twin.results(twin.run))
    with rnnx.use("numpy"):
        assert_close(
            fused, twin.results(lambda: alone(twin.levels(), twin.x, twin.states, twin.live, twin.reset, twin.zero))
        )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(8))
def test_rows_equal_their_segments_and_fused_equals_stepwise(device, seed):
    check_draw(seed)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("seed", range(8, 150))
def test_many_more_draws_on_numpy(seed):
    check_draw(seed)


def tagger(**options):
    return nn.Sequencer(nn.Embedding(10, 4, padding_idx=0), nn.LSTMCell(4, 5), nn.Linear(5, 3), **options)


@pytest.mark.core
def test_left_padding_with_mask_zero(device):
    model, rows = tagger(mask_zero=True, batch_first=True), np.array([[0, 0, 0, 5, 9], [0, 7, 2, 5, 9]])
    y = model(rows)[0].numpy()
    assert not y[rows == 0].any()
    assert_close([y[0, 3:], y[1, 1:]], [model([[5, 9]])[0][0], model([[7, 2, 5, 9]])[0][0]])


@pytest.mark.core
@pytest.mark.parametrize("by_reset", [False, True])
def test_nothing_crosses_a_boundary(device, by_reset):
    layer, a, b = nn.LSTM(3, 4, 2, bidirectional=True, mask_zero=not by_reset), normal(2, 1, 3), normal(3, 1, 3)
    x = rnnx.tensor(np.concatenate([a, b] if by_reset else [a, np.zeros((1, 1, 3)), b]), requires_grad=True)
    y = layer(x, reset=np.arange(5)[:, None] == 2 if by_reset else None)[0]
    assert_close([y[:2], y[-3:]], [layer(a)[0], layer(b)[0]])
    y[-3:].sum().backward()
    assert not x.grad.numpy()[:-3].any() and x.grad.numpy()[-3:].all()


@pytest.mark.core
def test_unsorted_lengths_with_an_empty_row(device):
    layer, x, h, lengths = nn.GRU(3, 4), normal(8, 4, 3), normal(1, 4, 4), [3, 8, 0, 1]
    y, final = layer(x, h, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_close([y[:length, row], final[:, row]], layer(x[:length, row], h[:, row]))
        assert not y.numpy()[length:, row].any()
    assert_close(final[:, 2], h[:, 2], 0)


@pytest.mark.core
def test_padding_may_lie_anywhere(device):
    mask = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], bool)
    x = np.full((3, 3, 2), np.nan)
    x[mask] = np.tile(normal(2, 2), (3, 1))
    y, state = nn.LSTM(2, 4, bidirectional=True, batch_first=True)(x, mask=mask)
    for rows in (y.numpy()[mask].reshape(3, -1), *(part.numpy().swapaxes(0, 1) for part in state)):
        assert_close([rows[1], rows[2]], [rows[0], rows[0]], 1e-6)


def test_masked_positions_reach_no_plain_member(device):
    model, mask = tagger(), np.array([[1, 0], [1, 1], [0, 0]], bool)
    results = []
    for filler in (1, -7):
        outputs = model(np.where(mask, [[2, 3], [4, 5], [6, 7]], filler), mask=rnnx.tensor(mask))
        results.append([outputs, gradients(outputs, list(model.parameters()))])
    assert_close(*results, 0)
    assert not results[0][0][0].numpy()[~mask].any()


def test_a_batch_with_no_live_step(device):
    model = tagger()
    y, state = model(np.ones((3, 2), int), lengths=[0, 0])
    assert y.shape == (3, 2, 3)
    assert not any(np.any(part) for part in [y.numpy(), *gradients([y, state], list(model.parameters()))])


def test_a_members_own_mask_zero_tests_its_own_input():
    embedding, layer = nn.Embedding(5, 3, padding_idx=0), nn.GRU(3, 4, bidirectional=True, mask_zero=True)
    tokens, lengths = np.array([[1, 0], [0, 2], [3, 4], [4, 4]]), [4, 3]
    y, (state,) = nn.Sequencer(embedding, layer)(tokens, lengths=lengths)
    assert_close([y, state], layer(embedding(tokens), lengths=lengths))
