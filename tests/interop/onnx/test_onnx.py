"""ONNX in and out, against onnxruntime and ONNX's own conformance cases."""

import functools
import importlib
import warnings

import numpy as np
import pytest
import torch

import rnnx
from examples.cells import CELLS
from rnnx import interop, nn, optim
from rnnx.nn._layers.activations import BY_NAME
from tests.compiler.match.test_standard import STANDARD, Spelled
from tests.engine.test_masks import Draw
from tests.engine.test_users_cells import Equation, RandomCell, branching
from tests.helpers import assert_close, fast_paths, flatten, library, normal, paths

onnx, onnxruntime = library("onnx"), library("onnxruntime")
helper, as_tensor = onnx.helper, onnx.numpy_helper.from_array
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATIONS = {"Tanh": 0, "Sigmoid": 0, "Relu": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1}
ACTIVATIONS |= {"ThresholdedRelu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def model_of(nodes, inputs, outputs, constants):
    def described(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)

    graph = helper.make_graph(
        nodes,
        "test",
        [described(*entry) for entry in inputs.items()],
        [described(name, np.zeros(0, "f")) for name in outputs],
        [as_tensor(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def serve(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def exported(model, x, tmp_path, state=None, lengths=None, **options):
    """What onnxruntime gives for the model's file."""
    path = tmp_path / "model.onnx"
    interop.to_onnx(model, path, lengths=lengths is not None, state=state is not None, **options)
    onnx.checker.check_model(path, full_check=True)
    inputs = {"x": x} | ({} if lengths is None else {"lengths": np.asarray(lengths, np.int64)})
    return serve(path, inputs | {f"state_{k}": np.asarray(s) for k, s in enumerate(flatten(state)) if s is not None})


def joined(y):
    """ONNX's (steps, directions, batch, size) as rnnx has it."""
    return y.transpose(0, 2, 1, 3).reshape(len(y), y.shape[2], -1)


@functools.cache
def conformance_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = importlib.import_module("onnx.backend.test.loader").load_model_tests(kind="node")
    return [case for case in cases if case.model.graph.node and case.model.graph.node[0].op_type in GATES]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fixed sequence_lens")
def test_the_conformance_cases():
    assert len(conformance_cases()) >= 18
    for case in conformance_cases():
        ((x, *weights), wanted), (node,) = case.data_sets[0], case.model.graph.node
        (layer,) = interop.from_onnx(
            model_of([node], {node.input[0]: x}, [], dict(zip(filter(None, node.input[1:]), weights, strict=True)))
        ).values()
        y, state = layer(x)
        got = [y.reshape(*y.shape[:2], -1, layer.hidden_size), *flatten(state)]
        got = [got[0], *(s.transpose(0, 1) for s in got[1:])] if layer.batch_first else [y_of(got[0]), *got[1:]]
        assert_close([value for value, name in zip(got, node.output, strict=False) if name], list(wanted), 1e-5)


def y_of(y):
    return y.permute(0, 2, 1, 3)


def random_node(seed):
    rng, op = np.random.default_rng(seed), list(GATES)[seed % 3]
    attributes = {"hidden_size": 5, "direction": str(rng.choice(["forward", "reverse", "bidirectional"]))}
    sides, rows = 1 + (attributes["direction"] == "bidirectional"), 5 * GATES[op]
    choices = {"clip": 0.7} | {"LSTM": {"input_forget": 1}, "GRU": {"linear_before_reset": 1}, "RNN": {}}[op]
    attributes |= {name: value for name, value in choices.items() if rng.random() < 0.4}
    if rng.random() < 0.7:
        names = rng.choice(list(ACTIVATIONS), sides * {"LSTM": 3, "GRU": 2, "RNN": 1}[op]).tolist()
        attributes["activations"] = names
        for place, kind in enumerate(("alpha", "beta")):
            if count := sum(ACTIVATIONS[name] > place for name in names):
                attributes[f"activation_{kind}"] = rng.uniform(0.2, 0.8, count).tolist()
    shapes = {"W": (sides, rows, 3), "R": (sides, rows, 5)}
    optional = {"B": (sides, 2 * rows)} | ({"P": (sides, 15)} if op == "LSTM" else {})
    shapes |= {name: shape for name, shape in optional.items() if rng.random() < 0.7}
    weights = {name: 0.25 * normal(*shape, seed=seed) for name, shape in shapes.items()}
    inputs = {"X": normal(6, 4, 3), "lengths": np.array([6, 1, 4, 3], np.int32), "h": 0.3 * normal(sides, 4, 5)}
    inputs |= {"c": 0.3 * normal(sides, 4, 5, seed=1)} if op == "LSTM" else {}
    sources = ["X", "W", "R", "B", "lengths", "h", "c", "P"][: 8 if op == "LSTM" else 6]
    outputs = ["Y", "Y_h", "Y_c"][: len(inputs) - 1]
    node = helper.make_node(op, [name * (name in inputs | weights) for name in sources], outputs, **attributes)
    return model_of([node], inputs, outputs, weights), inputs


def check_random_node(seed, tmp_path):
    model, inputs = random_node(seed)
    x, lengths, *state = inputs.values()
    y, *finals = serve(model, inputs)
    layer, state = interop.from_onnx(model)["Y"], state[0] if len(state) == 1 else tuple(state)
    assert_close(layer(x, state, lengths=lengths), [joined(y), finals], 1e-5)
    assert paths(layer, x) and set(paths(layer, x)) <= fast_paths()
    assert_close(exported(layer, x, tmp_path, state, lengths), [joined(y), finals], 1e-5)
    if "Softplus" not in str(model.graph.node):  # which may have become a Scan
        assert len(interop.from_onnx(tmp_path / "model.onnx")) == 1


@pytest.mark.slow(keep=19)
@pytest.mark.parametrize("seed", range(120))
def test_random_attributes_agree_with_onnxruntime_both_ways(seed, tmp_path):
    check_random_node(seed, tmp_path)


@pytest.mark.on("cpu", "opencl:pocl", "cuda")
@pytest.mark.parametrize("seed", range(2))
def test_imported_layers_run_on_devices(device, seed, tmp_path):
    check_random_node(seed, tmp_path)


@pytest.mark.parametrize("after", [0, 1])
def test_a_gru_with_distinct_gates_and_either_reset(device, after):
    weights = {"W": normal(1, 12, 3), "R": normal(1, 12, 4), "B": normal(1, 24)}
    node = helper.make_node("GRU", ["X", *weights], ["Y"], "gru", hidden_size=4, linear_before_reset=after)
    model, x = model_of([node], {"X": normal(5, 2, 3)}, ["Y"], weights), normal(5, 2, 3)
    layer = interop.from_onnx(model)["gru"]
    assert type(layer) is nn.GRU
    assert_close(layer(x)[0], joined(serve(model, {"X": x})[0]), 1e-5)


def test_an_imported_layer_trains_further():
    model, inputs = random_node(3)
    (layer,), losses = interop.from_onnx(model).values(), []
    adam = optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(20):
        adam.zero_grad()
        losses.append(((layer(inputs["X"])[0] - 0.2) ** 2).mean())
        losses[-1].backward()
        adam.step()
    assert losses[-1] < 0.7 * losses[0]


def test_weights_in_subgraphs_constants_and_external_files(tmp_path):
    x, w, r, h = normal(5, 2, 3), normal(1, 40, 3), 0.1 * normal(1, 40, 40), normal(1, 1, 40)
    inner = [
        helper.make_node("Constant", [], ["turned"], value=as_tensor(w.swapaxes(1, 2))),
        helper.make_node("Transpose", ["turned"], ["W"], perm=[0, 2, 1]),
        helper.make_node("RNN", ["X", "W", "R", "", "", "h"], ["inner"], "same", hidden_size=40),
    ]
    branch = model_of(inner, {}, ["inner"], {}).graph
    node = helper.make_node("If", ["flag"], ["Y"], then_branch=branch, else_branch=branch)
    inputs = {"X": x, "flag": np.array(True)}
    model = model_of([node], inputs, ["Y"], {"R": r, "h": h.repeat(2, 1)})
    want = joined(serve(model, inputs)[0])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    layers = interop.from_onnx(tmp_path / "m.onnx")
    assert list(layers) == ["same", "same#2"]
    assert_close([layers["same"](x)[0], layers["same#2"](x[:, :1])[0]], [want, want[:, :1]], 1e-5)
    assert_close(exported(layers["same"], x, tmp_path)[0], want, 1e-5)
    with pytest.raises(ValueError, match="external file"):
        interop.from_onnx(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match="external data beside it"):
        interop.from_onnx(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore")
def test_what_pytorch_exports(tmp_path):
    source, x = torch.nn.LSTM(3, 70, 2, bidirectional=True), torch.tensor(normal(5, 2, 3))
    torch.onnx.export(source, (x,), tmp_path / "m.onnx", dynamo=False, do_constant_folding=False)
    assert_close(nn.Sequencer(*interop.from_onnx(tmp_path / "m.onnx").values())(x)[0], source(x)[0], 1e-5)


class Started(torch.nn.Module):
    """A layer whose initial state is `start(h0, x)`, for a learnt h0."""

    def __init__(self, layer, start):
        super().__init__()
        self.layer, self.start = layer, start
        self.h0 = torch.nn.Parameter(torch.tensor(normal(layer.num_layers * (1 + layer.bidirectional), 1, 4)))

    def forward(self, x):
        h = self.start(self.h0, x)
        return self.layer(x, (h, 2 * h) if isinstance(self.layer, torch.nn.LSTM) else h)[0]

    def imported(self, path, free=True):
        axes = {"x": {0: "steps", 1: "batch"}} if free else None
        torch.onnx.export(self, (torch.zeros(5, 2, 3),), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return nn.Sequencer(*interop.from_onnx(path).values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize(
    "make, start",
    [
        (lambda t: t.GRU(3, 4), lambda h0, x: h0.expand(-1, x.size(1), -1)),
        (lambda t: t.LSTM(3, 4, 2, bidirectional=True), lambda h0, x: h0.tanh().repeat(1, x.size(1), 1)),
        (lambda t: t.RNN(3, 4), lambda h0, x: x.new_zeros(1, x.size(1), 4) + h0.sigmoid() @ h0[0].T),
        (lambda t: t.GRU(3, 4), lambda h0, x: torch.ones_like(x.exp()[:1, :, :1]) * h0),
    ],
)
def test_a_learnt_initial_state_is_the_default_at_any_batch_size(make, start, free, tmp_path):
    source, x = Started(make(torch.nn), start), normal(6, 7, 3)
    assert_close(source.imported(tmp_path / "m.onnx", free)(x)[0], source(torch.tensor(x)), 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "start",
    [
        lambda h0, x: h0 * x[:1, :, :1],
        lambda h0, x: h0.expand(-1, x.size(1), -1) / x.size(0),
        lambda h0, x: h0 + torch.randn(1, x.size(1), 4),
    ],
)
def test_an_initial_state_that_the_model_computes_as_it_runs_is_named(start, tmp_path):
    with pytest.raises(UserWarning, match="computes initial_h"):
        Started(torch.nn.GRU(3, 4), start).imported(tmp_path / "m.onnx")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("state", [False, True])
def test_a_state_that_is_zeros_or_an_input_leaves_a_plain_layer(state, tmp_path):
    interop.to_onnx(nn.LSTM(3, 4, 2, bidirectional=True), tmp_path / "m.onnx", state=state)
    assert [type(layer) for layer in interop.from_onnx(tmp_path / "m.onnx").values()] == [nn.LSTM] * 2


def test_a_constant_cell_state_is_kept_beside_a_given_hidden_state():
    inputs, weights = {"X": normal(5, 2, 3), "h": normal(1, 2, 4)}, {"W": normal(1, 16, 3), "R": normal(1, 16, 4)}
    node = helper.make_node("LSTM", ["X", "W", "R", "", "", "h", "c"], ["Y"], hidden_size=4)
    model = model_of([node], inputs, ["Y"], {**weights, "c": normal(1, 2, 4, seed=1)})
    y, _ = interop.from_onnx(model)["Y"](inputs["X"], (inputs["h"], None))
    assert_close(y, joined(serve(model, inputs)[0]), 1e-5)


def test_weights_are_computed_by_any_operator_and_at_any_depth():
    chain = [helper.make_node("Neg", [f"w{n}"], [f"w{n + 1}"]) for n in range(1100)]
    nodes = [*chain, helper.make_node("Softmax", ["w1100"], ["W"]), helper.make_node("RNN", list("XWR"), ["Y"])]
    nodes[-1].attribute.append(helper.make_attribute("hidden_size", 2))
    x = normal(5, 2, 3)
    model = model_of(nodes, {"X": x}, ["Y"], {"w0": normal(1, 2, 3), "R": normal(1, 2, 2)})
    assert_close(interop.from_onnx(model)["Y"](x)[0], joined(serve(model, {"X": x})[0]), 1e-5)


@pytest.mark.parametrize("op, inputs", [("ConstantOfShape", ["n"]), ("Expand", ["R", "n"]), ("Tile", ["R", "n"])])
def test_a_size_that_a_file_only_claims_is_refused_before_it_is_made(op, inputs):
    nodes = [helper.make_node(op, inputs, ["W"]), helper.make_node("RNN", list("XWR"), ["Y"])]
    model = model_of(nodes, {"X": normal(1)}, ["Y"], {"R": normal(1, 1, 1), "n": np.array([1, 1, 10**13])})
    with pytest.raises(ValueError, match="10,000,000,000,000 elements"):
        interop.from_onnx(model)


def two_layers():
    nodes = [helper.make_node(op, ["X", *"WR"], [op.lower()], hidden_size=2) for op in ("RNN", "GRU")]
    nodes[1].input[1:] = "UV"
    shapes = {"W": (1, 2, 3), "R": (1, 2, 2), "U": (1, 6, 3), "V": (1, 6, 2)}
    return model_of(nodes, {"X": normal(1)}, ["gru"], {name: normal(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("name", [b"GR\xff", b"GRV"])
def test_a_layer_whose_operator_is_damaged_is_not_passed_over(name, tmp_path):
    (tmp_path / "m.onnx").write_bytes(two_layers().SerializeToString().replace(b"GRU", name))
    with pytest.raises(ValueError, match="damaged"):
        interop.from_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize("kind", [0, 99, onnx.TensorProto.INT32, onnx.TensorProto.STRING, onnx.TensorProto.DOUBLE])
def test_a_damaged_data_type_is_refused(kind):
    model = two_layers()
    model.graph.initializer[0].data_type = kind
    with pytest.raises(ValueError, match="node 'rnn' cannot be read"):
        interop.from_onnx(model)


@pytest.mark.filterwarnings("ignore")
def test_a_file_with_any_byte_changed_is_read_or_refused_with_a_value_error(tmp_path):
    Started(torch.nn.GRU(3, 4), lambda h0, x: h0.expand(-1, x.size(1), -1)).imported(tmp_path / "m.onnx")
    whole, rng, refused = (tmp_path / "m.onnx").read_bytes(), np.random.default_rng(0), 0
    for place in rng.integers(len(whole), size=200):
        (tmp_path / "m.onnx").write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            interop.from_onnx(tmp_path / "m.onnx")
        except ValueError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("activation", BY_NAME)
def test_every_activation_is_served_far_from_zero(kind, activation, tmp_path):
    x = np.array([[[89], [-89], [500], [-500], [1e6], [-1e6]]], np.float32)
    for option in ["activation", "gate_activation"][: 1 + (kind is not nn.RNN)]:
        layer = kind(1, 1, **{option: activation})
        layer.weight_ih_l0.copy_(1)
        np.testing.assert_allclose(exported(layer, x, tmp_path)[0], layer(x)[0].numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "op, sources, attributes, message",
    [
        ("RNN", "XWX", {}, r"R \(X\) is not a constant"),
        ("RNN", "XRR", {"hidden_size": 3}, r"W should have shape \(1, 3, 2\)"),
        ("RNN", "XWR", {"activations": ["Gelu"]}, "activation Gelu"),
        ("RNN", "XWR", {"direction": "up"}, "'up'"),
        ("RNN", "XWR", {"zoneout": 0.1}, "attribute zoneout"),
        ("DynamicQuantizeLSTM", "XWR", {"domain": "com.microsoft"}, "DynamicQuantizeLSTM.*com.microsoft"),
        ("Add", "XW", {}, "no LSTM, GRU or RNN node"),
    ],
)
def test_a_node_that_cannot_be_read_is_named(op, sources, attributes, message):
    node = helper.make_node(op, list(sources), ["Y"], **attributes)
    with pytest.raises(ValueError, match=message):
        interop.from_onnx(model_of([node], {"X": normal(1)}, ["Y"], {"W": normal(1, 2, 3), "R": normal(1, 2, 2)}))


def test_a_file_that_is_not_onnx_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(random_node(0)[0].SerializeToString()[:-30])
    with pytest.raises(ValueError, match="cut is not a whole ONNX model"):
        interop.from_onnx(tmp_path / "cut")


@pytest.mark.slow(keep=14)
@pytest.mark.parametrize("seed", range(60))
def test_random_models_are_served_with_states_and_lengths(seed, tmp_path):
    draw = Draw(seed, standard=False)
    model = draw.model
    x = np.ascontiguousarray(np.nan_to_num(draw.x.numpy()).swapaxes(0, int(model.batch_first)))
    state = nn.detach_state(model.eval()(x + 1)[1])
    for given in ({}, {"state": state, "lengths": draw.flags.get("lengths", draw.live.sum(0))}):
        got = exported(model.train(), x, tmp_path, **given)
        assert model.training
        assert_close(got, model.eval()(x, **given), 1e-5)


@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_cell_is_one_node_however_it_is_spelled(name, tmp_path):
    model, x = nn.Sequencer(Spelled(STANDARD[name])), normal(5, 2, 3)
    interop.to_onnx(model, tmp_path / "m.onnx", example=x)
    assert [node.op_type in GATES for node in onnx.load(tmp_path / "m.onnx").graph.node].count(True) == 1
    assert_close(serve(tmp_path / "m.onnx", {"x": x}), model(x), 1e-5)


@pytest.mark.parametrize("kind", CELLS)
def test_a_users_cell_is_a_scan_with_free_steps_and_batch(kind, tmp_path):
    model = nn.Sequencer(
        nn.Embedding(9, 3), nn.Dropout(), kind(3, 4), nn.LayerNorm(4), nn.Linear(4, 9), nn.LogSoftmax()
    )
    interop.to_onnx(model, tmp_path / "m.onnx")
    assert "Scan" in [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    for tokens in (np.arange(14).reshape(7, 2) % 9, np.array([[3, 1, 4, 1, 5]])):
        assert_close(serve(tmp_path / "m.onnx", {"x": tokens}), model.eval()(tokens), 1e-5)


@pytest.mark.slow(keep=19)
@pytest.mark.parametrize("seed", range(40))
def test_random_cells_are_served(seed, tmp_path):
    cell, x = RandomCell(seed), normal(4, 3, 5)
    cell(rnnx.tensor(x[0], "float64"))
    model = nn.Sequencer(cell).to("float32").eval()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Dropout, "forward", lambda self, x: x)
        interop.to_onnx(model, tmp_path / "m.onnx", example=x)
        assert_close(serve(tmp_path / "m.onnx", {"x": x}), model(x), 1e-5)


def test_masked_tokens_and_nested_directions(tmp_path):
    inner = nn.Sequencer(nn.GRU(3, 2, bidirectional=True), nn.Tanh())
    model = nn.Sequencer(nn.Embedding(5, 3), nn.BiSequencer(inner, merge="sum"), nn.Linear(4, 2), mask_zero=True)
    tokens, lengths = np.array([[0, 1], [2, 0], [3, 4], [1, 99]]), [4, 3]
    assert_close(exported(model, tokens, tmp_path, lengths=lengths), model(tokens, lengths=lengths), 1e-5)


@pytest.mark.parametrize("activation", ["tanh", "softsign"])
@pytest.mark.parametrize(
    "change",
    [
        {"bias_ih_l0": None},
        {"bias_hh_l0_reverse": None},
        {"bias_ih_l0": None, "bias_hh_l0": None},
        {"peephole": False},
    ],
    ids=" ".join,
)
def test_a_layer_that_has_lost_a_weight_is_written_without_it(change, activation, tmp_path):
    layer, x = nn.LSTM(3, 2, bidirectional=True, activation=activation, peephole="peephole" in change), normal(5, 2, 3)
    for name, value in change.items():
        setattr(layer, name, value)
    assert_close(exported(layer, x, tmp_path), layer(x), 1e-5)


@pytest.mark.parametrize("name", ["bias_ih", "forward"])
def test_a_built_in_cell_is_written_with_what_it_was_given_later(name, tmp_path):
    cell, x = nn.GRUCell(3, 2, bias=False, activation="softsign"), normal(5, 2, 3)
    setattr(cell, name, nn.Parameter(normal(6)) if name == "bias_ih" else lambda x, h: h + x[:, :2])
    assert_close(exported(nn.Sequencer(cell), x, tmp_path, example=x), nn.Sequencer(cell)(x), 1e-5)


class Annealed(nn.Module):
    def train(self, mode=True):
        self.sharpness = 1 if mode else 5
        return super().train(mode)

    def forward(self, x):
        return (self.sharpness * x).tanh()


def test_eval_mode_is_what_a_modules_own_train_makes_it_and_is_undone(tmp_path):
    model, x = nn.Sequencer(nn.GRU(3, 2), Annealed(), nn.Dropout()).train(), normal(5, 2, 3)
    model[2].eval()
    got = exported(model, x, tmp_path)
    assert [module.training for module in model.modules()] == [True, True, True, False] and model[1].sharpness == 1
    assert_close(got, model.eval()(x), 1e-5)


class Doubled(nn.GRU):
    def forward(self, x, state=None, **flags):
        return super().forward(2 * x, state, **flags)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.Sequencer(Equation(branching)), "Equation cannot be written.*batch axis"),
        (lambda: nn.Sequencer(nn.Linear(2, 3), Doubled(3, 4)), "Doubled cannot be written.*own forward"),
        (lambda: nn.Linear(2, 3), "takes a recurrent layer.*got Linear"),
        (lambda: nn.Sequencer(nn.Tanh()), "Pass example=x"),
    ],
)
def test_a_model_that_cannot_be_written_is_named(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        interop.to_onnx(make(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
