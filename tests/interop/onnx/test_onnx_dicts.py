"""Dicts of inputs and contexts, exported and run by onnxruntime at other sizes than the example's."""

import numpy as np
import pytest

from examples.cells.attention import AttentionDecoder
from rnnx import interop, nn
from tests.helpers import assert_close, flatten, library, normal
from tests.nn.recurrent.test_cell_contract import ours as captioner

onnx, onnxruntime = library("onnx"), library("onnxruntime")

LENGTHS = np.array([6, 0, 2, 5])
TOKENS, FEATURES = np.arange(24).reshape(6, 4) % 7, normal(6, 4, 4)


def named(stem, value):
    return {f"{stem}_{key}": part for key, part in value.items()} if isinstance(value, dict) else {stem: value}


def first_row(value, key):
    return {name: part[key] for name, part in value.items()} if isinstance(value, dict) else value[key]


def check(model, x, context, tmp_path, lengths=LENGTHS):
    """Returns the file's graph."""
    path, given = tmp_path / "model.onnx", {} if context is None else named("context", context)
    examples = {"example": first_row(x, np.s_[:1, :1]), "context": first_row(context, np.s_[:1]) if given else None}
    interop.to_onnx(model, path, lengths=True, state=True, **examples)
    onnx.checker.check_model(path, full_check=True)
    state = nn.detach_state(model(x, lengths=lengths, context=context)[1])
    given |= named("x", x) | {f"state_{k}": part.numpy() for k, part in enumerate(flatten(state))}
    served = onnxruntime.InferenceSession(path)
    y, finals = model(x, state, lengths=lengths, context=context)
    assert [output.name for output in served.get_outputs()][: len(named("y", y))] == list(named("y", y))
    assert_close(served.run(None, given | {"lengths": lengths}), [*named("y", y).values(), finals], 1e-5)
    return onnx.load(path).graph


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_dict_and_a_context_reach_both_directions_and_padding_is_not_read(tmp_path, batch_first):
    model, live = nn.BiSequencer(captioner(), batch_first=batch_first), np.arange(6)[:, None] < LENGTHS
    x = {"tokens": np.where(live, TOKENS, 999), "features": np.where(live[..., None], FEATURES, np.nan)}
    x = {key: part.swapaxes(0, 1) if batch_first else part for key, part in x.items()}
    check(model, x, {"gain": normal(4, 4)}, tmp_path)


def test_attention_reads_its_memory_whose_keys_are_computed_once(tmp_path):
    model = nn.Sequencer(nn.Embedding(7, 3), AttentionDecoder(3, 8), nn.GRU(16, 2))
    context = {"memory": normal(4, 37, 8), "padding": np.arange(37) >= np.array([[37], [1], [20], [5]])}
    graph = check(model, TOKENS, context, tmp_path)
    (scan,) = (node for node in graph.node if node.op_type == "Scan")
    body = onnx.helper.get_node_attr_value(scan, "body")
    key = model[1].key.weight.numpy().T.tobytes()
    (weight,) = (constant.name for constant in graph.initializer if constant.raw_data == key)
    assert not any(weight in node.input for node in body.node)
    assert "GRU" in [node.op_type for node in graph.node]


class Conditioned(nn.Cell):
    """A standard cell but for its context, which holds ids."""

    def __init__(self):
        super().__init__(state_size=5)
        self.speaker, self.gru = nn.Embedding(9, 4), nn.GRUCell(4, 5)

    def forward(self, x, h, context=None):
        return self.gru(x if context is None else x + self.speaker(context), h)


@pytest.mark.parametrize("context", [None, np.array([8, 0, 3, 3])], ids=["without", "with"])
def test_a_context_may_be_one_array_of_ids_or_optional(tmp_path, context):
    graph = check(
        nn.Sequencer(Conditioned(), mask_zero=context is not None),
        FEATURES * (TOKENS[..., None] > 0),
        context,
        tmp_path,
    )
    assert ("GRU" in [node.op_type for node in graph.node]) == (context is None)


class Join(nn.Module):
    def __init__(self):
        self.words, self.pairs = nn.Embedding(7, 4), nn.Embedding(7, 2)

    def forward(self, x):
        joined = self.words(x["words"]) + self.pairs(x["pairs"]).flatten(1) * x["known"][:, None]
        return {"features": joined, "tokens": x["words"]}


class Heads(nn.Module):
    def forward(self, h):
        return {"mean": h[:, :2], "grid": h.reshape(-1, 2, 3).exp(), "is_positive": h[:, 0] > 0}


def test_plain_members_take_and_return_dicts(tmp_path):
    x = {"words": TOKENS, "pairs": np.stack([6 - TOKENS, TOKENS // 2], -1), "known": TOKENS > 2}
    check(nn.Sequencer(Join(), captioner(), Heads()), x, {"gain": normal(4, 4)}, tmp_path)


@pytest.mark.parametrize(
    "model, options, message",
    [
        (nn.GRU(4, 2), {"example": {"a": FEATURES}}, r"GRU cannot .* takes one array, and gets a dict of \['a'\]"),
        (nn.Sequencer(nn.Tanh()), {"example": {"a": FEATURES}}, "Tanh cannot .* takes one array"),
        (nn.Sequencer(Join(), mask_zero=True), {"example": {"a": FEATURES}}, "takes one array"),
        (nn.GRU(4, 2), {"context": FEATURES[0]}, "no cell's forward has a parameter named context"),
        (captioner(), {"example": {"tokens": TOKENS, "features": FEATURES}}, "Pass an example of one as context="),
        (nn.GRU(4, 2), {"example": LENGTHS}, "axes for the steps and batch"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, model, options, message):
    with pytest.raises(ValueError, match=message):
        interop.to_onnx(model, tmp_path / "model.onnx", **options)
