"""Each operator is read as the file's own opset defines it, against onnxruntime."""

import warnings

import numpy as np
import pytest
import torch

from rnnx import interop, nn
from tests.helpers import assert_close, normal
from tests.interop.onnx.test_onnx import Started, helper, joined, model_of, onnx, serve

OPSETS = range(7, 24)
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]
DATA, CHANNELS = np.abs(normal(2, 3, 4)) + 0.1, np.abs(normal(3)) + 0.1
IMAGE, THIN = DATA[None], DATA.reshape(2, 1, 3, 1, 4)

# An operator, its first opset here, and its arguments. Each is an attribute or an input, as an opset's schema has it.
CASES = [
    ("Squeeze", 7, [THIN], {"axes": [3, 1]}),
    ("Squeeze", 11, [THIN], {"axes": [-4, -2]}),
    ("Squeeze", 7, [THIN], {}),
    ("Unsqueeze", 7, [DATA], {"axes": [2, 0]}),
    ("Unsqueeze", 11, [DATA], {"axes": [-3, -1]}),
    ("Slice", 7, [DATA], {"starts": [1, -3], "ends": [100, -1], "axes": [1, 2]}),
    ("Slice", 7, [DATA], {"starts": [1], "ends": [2]}),
    ("Slice", 10, [DATA], {"starts": [-1], "ends": [-100], "axes": [2], "steps": [-2]}),
    ("Split", 7, [DATA], {"axis": 2, "split": [3, 1]}),
    ("Split", 7, [DATA], {"axis": 2, "num_outputs": 2}),
    *((f"Reduce{kind}", 7, [DATA], {"axes": [2, 0], "keepdims": 0}) for kind in REDUCTIONS),
    *((f"Reduce{kind}", 7, [DATA], {}) for kind in REDUCTIONS),
    ("Clip", 7, [DATA], {"min": 0.5, "max": 0.9}),
    ("Clip", 7, [DATA], {"max": 0.9}),
    ("Clip", 7, [DATA], {"min": 0.5}),
    ("Pad", 7, [DATA], {"pads": [0, 1, 2, 1, 0, 0], "value": 0.5, "constant_value": 0.5}),
    ("Pad", 7, [DATA], {"pads": [0, 1, 2, 0, 0, 1], "mode": "reflect"}),
    ("Pad", 7, [DATA], {"pads": [0, 1, -2, 0, -1, 1]}),
    *(
        (op, 7, [DATA], axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ({}, {"axis": 0}, {"axis": 1}, {"axis": 2})
    ),
    ("Softmax", 11, [DATA], {"axis": -2}),
    ("Dropout", 7, [DATA], {"ratio": 0.5}),
    ("TopK", 7, [DATA], {"k": 2, "K": [2], "axis": 1}),
    ("BatchNormalization", 7, [DATA, *[CHANNELS * n for n in (1, 2, 3, 4)]], {}),
    ("BatchNormalization", 7, [DATA, *[CHANNELS * n for n in (1, 2, 3, 4)]], {"momentum": 0.9}),
    ("Resize", 10, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Resize", 10, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 2.0]}),
    ("QuantizeLinear", 10, [DATA, np.float32(0.1), np.int8(1)], {}),
    ("Scatter", 9, [DATA, np.zeros((1, 3, 4), np.int64), -DATA[:1]], {}),
    ("Reshape", 7, [DATA], {"shape": [0, -1]}),
    ("Flatten", 7, [DATA], {"axis": 2}),
    ("Transpose", 7, [DATA], {}),
    ("Concat", 7, [DATA, -DATA], {"axis": 1}),
    ("Gather", 7, [DATA, np.array([2, 0])], {"axis": 1}),
    ("Tile", 7, [DATA], {"repeats": [1, 2, 1]}),
    ("Expand", 8, [THIN], {"shape": [2, 1]}),
    ("Gemm", 7, [DATA[0], DATA[1], CHANNELS], {"transB": 1, "alpha": 0.5}),
    ("LpNormalization", 7, [DATA - 1], {"p": 1, "axis": 1}),
    ("DequantizeLinear", 10, [np.arange(-3, 3, dtype=np.int8), np.float32(0.1), np.int8(1)], {}),
]


def as_input(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == float else array


def with_computed_bias(op, opset, data, arguments):
    """An RNN of one unit for each number that the operator gives. Those are its bias, and so its output."""
    schema = onnx.defs.get_schema(op, opset)
    constants = {f"data{number}": np.asarray(array) for number, array in enumerate(data)}
    later = [entry.name for entry in schema.inputs[len(data) :]]
    constants |= {name: as_input(arguments[name]) for name in later if name in arguments}
    constants |= {"roi": np.zeros(0, "f")} if "roi" in later else {}
    sources = [*list(constants)[: len(data)], *(name * (name in constants) for name in later)]
    while not sources[-1]:
        sources.pop()
    attributes = {name: value for name, value in arguments.items() if name in schema.attributes}
    node = helper.make_node(op, sources, ["result", "other"][: 1 + (op in ("Split", "TopK"))], **attributes)
    cast = helper.make_node("Cast", ["result"], ["floats"], to=onnx.TensorProto.FLOAT)
    (result,) = serve(at_opset(model_of([node, cast], {}, ["floats"], constants), opset), {})

    size = result.size
    constants |= {
        "empty": np.zeros((0, *result.shape[1:]), "f"),
        "row": np.array([1, size]),
        "none": np.zeros((1, size), "f"),
    }
    constants |= {"W": np.zeros((1, size, 1), "f"), "R": np.zeros((1, size, size), "f")}
    nodes = [
        node,
        cast,
        helper.make_node("Concat", ["floats", "empty"], ["shaped"], axis=0),  # which checks the shape
        helper.make_node("Reshape", ["shaped", "row"], ["flat"]),
        helper.make_node("Concat", ["flat", "none"], ["B"], axis=1),
        helper.make_node("RNN", list("XWRB"), ["Y"], hidden_size=size),
    ]
    return at_opset(model_of(nodes, {"X": normal(1)}, ["Y"], constants), opset), result


def at_opset(model, opset):
    model.opset_import[0].version = opset
    return model


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("op, first, data, arguments", CASES, ids=[case[0] for case in CASES])
def test_an_operator_that_computes_a_weight_is_read_at_every_opset(op, first, data, arguments):
    for opset in range(first, OPSETS.stop):
        if not onnx.defs.get_schema(op, opset).deprecated:
            model, result = with_computed_bias(op, opset, data, arguments)
            bias = interop.from_onnx(model)["Y"].bias_ih_l0.numpy()
            np.testing.assert_allclose(bias, result.ravel(), rtol=1e-5, atol=1e-6, err_msg=f"opset {opset}")


STARTS = {
    "expanded": (lambda t: t.GRU(3, 4), lambda h0, x: h0.expand(-1, x.size(1), -1)),
    "repeated": (lambda t: t.LSTM(3, 4, 2, bidirectional=True), lambda h0, x: h0.tanh().repeat(1, x.size(1), 1)),
    "squeezed": (lambda t: t.GRU(3, 4, 2), lambda h0, x: h0.squeeze(1).unsqueeze(1).repeat(1, x.size(1), 1)),
    "normalised": (
        lambda t: t.RNN(3, 4, 2),
        lambda h0, x: (h0.softmax(-1) - h0.mean(0, True)).clamp(-0.2, 0.3).repeat(1, x.size(1), 1),
    ),
    "split": (lambda t: t.GRU(3, 4), lambda h0, x: torch.cat(h0.split([1, 3], 2)[::-1], 2).repeat(1, x.size(1), 1)),
}


@pytest.mark.slow(keep=9)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("opset", range(9, 21))
@pytest.mark.parametrize("name", STARTS)
def test_pytorchs_export_with_a_learnt_state_is_read_at_every_opset(name, opset, fold, tmp_path):
    make, start = STARTS[name]
    source, x, path = Started(make(torch.nn), start), normal(6, 7, 3), tmp_path / "m.onnx"
    options = {"opset_version": opset, "do_constant_folding": fold, "dynamic_axes": {"x": {0: "steps", 1: "batch"}}}
    torch.onnx.export(source, (torch.zeros(5, 2, 3),), path, dynamo=False, input_names=["x"], **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        y, _ = nn.Sequencer(*interop.from_onnx(path).values())(x)
    assert_close([y, y], [*serve(path, {"x": x}), source(torch.tensor(x))], 1e-5)


class Unsorted(Started):
    def forward(self, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(self.layer(packed, self.start(self.h0, x))[0])[0]

    def imported(self, path):
        example, axes = (torch.zeros(5, 2, 3), torch.tensor([3, 5])), {"x": {0: "steps", 1: "batch"}, "n": {0: "batch"}}
        torch.onnx.export(self, example, path, dynamo=False, input_names=["x", "n"], dynamic_axes=axes)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return nn.Sequencer(*interop.from_onnx(path).values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layers", [1, 2])
def test_a_learnt_state_survives_the_sorting_of_a_packed_batch(layers, tmp_path):
    source = Unsorted(torch.nn.GRU(3, 4, layers), lambda h0, x: h0.repeat(1, x.size(1), 1))
    x, lengths = normal(6, 3, 3), [2, 6, 4]
    y, _ = source.imported(tmp_path / "m.onnx")(x, lengths=lengths)
    assert_close(y, source(torch.tensor(x), torch.tensor(lengths)), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_state_for_each_row_is_not_taken_for_its_sorted_self(tmp_path):
    source = Unsorted(torch.nn.GRU(3, 4), lambda h0, x: torch.cat([h0, -h0], 1))
    with pytest.raises(UserWarning, match="computes initial_h"):
        source.imported(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_pytorchs_oldest_exports_are_read(kind, opset, tmp_path):
    source, x = getattr(torch.nn, kind)(3, 4, 2, bidirectional=True), normal(5, 2, 3)
    options = {"opset_version": opset, "do_constant_folding": False}
    torch.onnx.export(source, (torch.tensor(x),), tmp_path / "m.onnx", dynamo=False, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        y, _ = nn.Sequencer(*interop.from_onnx(tmp_path / "m.onnx").values())(x)
    assert_close(y, source(torch.tensor(x))[0], 1e-5)


def test_the_standard_domain_may_be_spelled_out():
    model, result = with_computed_bias("Softmax", 11, [DATA], {})
    model.opset_import[0].domain = "ai.onnx"
    assert_close(interop.from_onnx(model)["Y"].bias_ih_l0, result.ravel(), 1e-6)


def in_a_function(opset):
    """A model at opset 17 whose layer is in a function, and the same layer outside one."""
    x, weights = normal(5, 2, 3), {"w": normal(2, 3), "R": normal(1, 2, 2), "first": np.array([0])}
    lifted = ["w", "first"] if opset >= 13 else ["w"]
    body = [
        helper.make_node("Unsqueeze", lifted, ["W"], **({} if opset >= 13 else {"axes": [0]})),
        helper.make_node("RNN", list("XWR"), ["Y"], hidden_size=2),
    ]
    plain = at_opset(model_of(body, {"X": x}, ["Y"], weights), opset)
    model = model_of([helper.make_node("Layer", ["X", *weights], ["Y"], domain="own")], {"X": x}, ["Y"], weights)
    model.functions.append(helper.make_function("own", "Layer", ["X", *weights], ["Y"], body, plain.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model, plain, x


def test_a_layer_in_a_function_is_read_or_else_named():
    with pytest.raises(ValueError, match="function Layer holds a recurrent node"):
        interop.from_onnx(in_a_function(11)[0])
    model, plain, x = in_a_function(17)
    (layer,) = interop.from_onnx(model).values()
    assert_close(layer(x)[0], joined(serve(plain, {"X": x})[0]), 1e-5)


def test_broadcasting_from_before_opset_7_is_refused():
    nodes = [
        helper.make_node("Add", ["R", "b"], ["W"], broadcast=1, axis=1),
        helper.make_node("RNN", list("XWR"), ["Y"]),
    ]
    model = model_of(nodes, {"X": normal(1)}, ["Y"], {"R": normal(1, 2, 2), "b": normal(2)})
    with pytest.raises(ValueError, match="opset 7 or later"):
        interop.from_onnx(at_opset(model, 6))
