"""Ids, targets and gathers whose values only the device knows."""

import contextlib

import numpy as np
import pytest
import torch

import rnnx
from rnnx import nn
from rnnx._core.context import context, setting
from tests.helpers import assert_close, gradients, normal, paths, stepwise, with_core

IDS = np.arange(12).reshape(4, 3) * 5 % 7
LIVE = np.arange(4)[:, None] < [4, 1, 2]


def computed(values, dtype=None):
    """A tensor of which the host keeps no copy."""
    known = rnnx.tensor(values, dtype)
    return rnnx.Tensor._wrap(known.device.copy(known._array))


@contextlib.contextmanager
def no_download(device):
    device.download = lambda array: pytest.fail("the host read from the device")
    try:
        yield
    finally:
        del device.download


INDEXINGS = {
    "rows": lambda x, i, j: x[i],
    "a middle axis, from the end": lambda x, i, j: x[:, i - 7],
    "two tensors apart": lambda x, i, j: x[i, :, j],
    "a tensor and a list": lambda x, i, j: x[1:, i.T, [2, 0, 1, -1]],
    "no ids": lambda x, i, j: x[i[:0]],
    "gather": lambda x, i, j: x.gather(1, i[:, :, None]),
    "topk": lambda x, i, j: x.topk(3, 1).values,
    "the smallest": lambda x, i, j: x.topk(2, 0, largest=False).values,
}


@pytest.mark.parametrize("name", with_core(INDEXINGS, ["gather", "the smallest"]))
def test_indexing_agrees_with_pytorch_and_downloads_nothing(device, name):
    x, theirs = rnnx.tensor(normal(7, 7, 5), requires_grad=True), torch.tensor(normal(7, 7, 5), requires_grad=True)
    i, j = computed(IDS), computed([4, -5, 4], "int32")
    with no_download(device):
        got = INDEXINGS[name](x, i, j)
        got.sum().backward(retain_graph=True)
    want = INDEXINGS[name](theirs, torch.tensor(IDS), torch.tensor([4, -5, 4]))
    assert_close([got, gradients(got, [x])], [want, gradients(want, [theirs])], 1e-6)


@pytest.mark.core
@pytest.mark.parametrize("count, rows", [(1, 1), (33, 50), (1025, 3), (70_000, 2)])
def test_a_gradient_sums_groups_of_any_size_and_repeats_exactly(device, count, rows):
    ids, g = np.random.default_rng(0).integers(0, rows, count) ** 2 % rows, 1 + normal(count, 3)
    want = np.zeros((rows, 3))
    np.add.at(want, ids, g)
    found = []
    for _ in range(2):
        table = rnnx.zeros(rows, 3, requires_grad=True)
        table[computed(ids)].backward(g)
        found.append(table.grad.numpy())
    assert_close(found[0], want, 1e-5)
    assert np.array_equal(*found)


def language_model():
    return nn.Sequencer(nn.Embedding(7, 7), nn.LSTMCell(7, 19), nn.Linear(19, 7), batch_first=True)


def update(model, ids, mask):
    """The loss, with its gradients left in the model."""
    model.zero_grad()
    logits, state = model(ids, mask=LIVE.T)
    picked = nn.select_state(state, ids[:, 0] * 0)
    loss = nn.cross_entropy(logits, ids, mask=mask, ignore_index=5, weight=np.arange(7.0), label_smoothing=0.1)
    loss = loss + nn.nll_loss(logits, ids, mask=mask) + nn.mse_loss(logits, logits.detach() * 2, mask=mask)
    loss = loss + picked[0][0].sum()
    loss.backward()
    return loss


@pytest.mark.on("numpy", "cpu", "cuda")
@pytest.mark.parametrize("path", [contextlib.nullcontext, stepwise])
def test_an_update_downloads_nothing_and_never_checks_a_masked_id(device, path):
    model, padded = language_model(), np.where(LIVE, IDS, 10**12).T
    want = [update(model, padded, LIVE.T), *(p.grad for p in model.parameters())]
    ids, mask = computed(padded), computed(LIVE.T)
    with path(), no_download(device):
        loss = update(model, ids, mask)
    assert_close([loss, *(p.grad for p in model.parameters())], want)


@pytest.mark.on("cpu", "cuda")
def test_the_launches_do_not_depend_on_ids_or_masks(device, monkeypatch):
    model, calls = language_model(), []

    def spy(name, operation):
        def call(*arguments):
            calls[-1].append((name, [x.shape if hasattr(x, "storage") else np.shape(x) for x in arguments[:1]]))
            return operation(*arguments)

        return call

    for name in ("take", "locate", "group", "sum_groups", "matmul", "allocate", "upload"):
        monkeypatch.setitem(vars(device), name, spy(name, getattr(device, name)))
    for ids, mask in [(IDS, LIVE)] * 2 + [(IDS * 0 + 5, LIVE), (6 - IDS, LIVE & False)]:
        calls.append([])
        with setting(context, "replays", False):
            update(model, rnnx.tensor(ids.T), rnnx.tensor(mask.T))
    assert calls[1] == calls[2] == calls[3]


READERS = {
    "Embedding of 7": lambda ids: nn.Embedding(7, 2)(ids),
    "for an Embedding of 7": lambda ids: nn.Sequencer(nn.Embedding(7, 2), batch_first=True)(ids.T, lengths=[4, 1, 2])[
        0
    ],
    "axis of size 7 must be from -7": lambda ids: rnnx.ones(7, 2)[ids],
    "gather's index": lambda ids: rnnx.ones(4, 7).gather(1, ids),
    "among 7 classes": lambda ids: nn.cross_entropy(normal(4, 3, 7), ids, mask=rnnx.tensor(LIVE)),
}


@pytest.mark.parametrize("wrong", [7, -8, 2**32 + 1])
@pytest.mark.parametrize("rule", READERS)
def test_an_id_out_of_range_is_named_at_the_call_or_else_once_at_the_next_read(device, rule, wrong):
    ids, message = IDS.copy(), f"{rule}.*to 6; got {wrong}\\."
    ids[3, 0] = wrong
    for known in (ids, rnnx.tensor(ids)):
        with pytest.raises(IndexError, match=message):
            READERS[rule](known)
    rnnx.synchronize()
    for read in (lambda y: y.numpy(), lambda y: rnnx.synchronize(), lambda y: rnnx.ones(1).item()):
        y = READERS[rule](computed(ids))
        with pytest.raises(IndexError, match=message):
            read(y)
        assert np.isfinite(y.numpy()).all() and np.isfinite(READERS[rule](computed(IDS)).numpy()).all()


@pytest.mark.core
def test_the_earliest_fault_is_the_one_named_and_its_row_is_zeros(device):
    table = rnnx.ones(3, 2, requires_grad=True)
    rows = table[computed([1, -(2**40)])]
    (rows.sum() + table[computed([3])].sum()).backward()
    with pytest.raises(IndexError, match=str(-(2**40))):
        rnnx.synchronize()
    assert rows.numpy().tolist() == [[1, 1], [0, 0]] and table.grad.numpy().tolist() == [[0, 0], [1, 1], [0, 0]]


def test_known_ids_are_checked_at_the_call_on_the_way_through_a_cell():
    class Looks(nn.Cell):
        def __init__(self):
            super().__init__(state_size=2)
            self.table = nn.Parameter(rnnx.ones(6, 2))

        def forward(self, x, h):
            return h + self.table[x]

    assert paths(nn.Sequencer(Looks()), IDS % 6) == ["fused"]
    with pytest.raises(IndexError, match="got 6"):
        nn.Sequencer(Looks())(rnnx.tensor(IDS), mask=~LIVE)
    with pytest.raises(IndexError, match="got 6"), stepwise():
        nn.Sequencer(Looks())(rnnx.tensor(IDS), mask=~LIVE)


def test_ids_may_be_written_over_before_they_are_used_or_before_the_backward_pass():
    table, ids = rnnx.ones(3, 1, requires_grad=True), rnnx.tensor([[0, 2], [2, 2]])
    moved, rows = ids.T.reshape(-1), table[ids]
    ids.copy_(9)
    (rows.sum() + table[moved].sum()).backward()
    assert table.grad.numpy().tolist() == [[2], [0], [6]]


def test_a_single_index_is_a_view_as_in_pytorch():
    x = rnnx.tensor([1.0, 3, 2])
    x[x.argmax()].copy_(0)
    assert x.numpy().tolist() == [1, 0, 2]


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["table", "weight"])
def test_an_unused_row_of_a_small_table_neither_gives_nor_takes_a_nan(device, place, odd):
    ours, theirs = (nn.Embedding(3, 2), nn.Linear(2, 4)), (torch.nn.Embedding(3, 2), torch.nn.Linear(2, 4))
    results = []
    for (embedding, linear), convert in ((ours, computed), (theirs, torch.tensor)):
        values = {"table": normal(3, 2), "weight": normal(4, 2)}
        values[place][2, 0] = odd
        embedding.load_state_dict({"weight": torch.tensor(values["table"])})
        linear.load_state_dict({"weight": torch.tensor(values["weight"]), "bias": torch.zeros(4)})
        linear(embedding(convert(IDS % 2))).sum().backward()
        results.append([np.nan_to_num(p.grad.numpy(), nan=7, posinf=7) for p in (embedding.weight, linear.weight)])
    assert_close(*results)


@pytest.mark.parametrize(
    "values",
    [
        np.array([np.nan, 2, 1, np.inf, np.nan, 1, -np.inf] * 50, np.float32),
        np.array([0, -(2**63), 5, 2**63 - 1, -1]),
        np.array([0, -(2**31), 5], np.int32),
        np.array([True, False, True, False]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_the_smallest_come_first_and_nan_last(device, values):
    for k in (1, len(values)):
        found = rnnx.tensor(values).topk(k, largest=False)
        assert found.indices.numpy().tolist() == np.argsort(values, kind="stable")[:k].tolist()
        np.testing.assert_array_equal(found.values.numpy(), np.sort(values)[:k])


@pytest.mark.parametrize("reader", [nn.Embedding, lambda *sizes: rnnx.ones(*sizes).__getitem__])
@pytest.mark.parametrize("make, cure", [(rnnx.tensor, r"\.to\(dtype='int64'\)"), (list, r"np\.asarray")])
def test_float_ids_are_told_a_cure_that_exists(reader, make, cure):
    with pytest.raises(TypeError, match=cure):
        reader(3, 2)(make([1.0]))
