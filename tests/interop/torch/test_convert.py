"""A converted layer is held to the same layer before `convert`."""

import copy
import functools
import gc
import inspect
import io
import itertools
import pickle
import pickletools
import weakref

import pytest

import rnnx
from rnnx.interop import convert, from_torch, revert
from rnnx.interop._torch import layer_choice
from tests.helpers import assert_close, flatten, library, weighted_sum
from tests.interop.torch.common import F, leaf, nn, torch

rnn = nn.utils.rnn
STEPS, BATCH, INPUTS, HIDDEN = 7, 5, 4, 6
LENGTHS = [3, 7, 1, 7, 4]

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def every_size_on_rnnx(monkeypatch):
    """Calls as small as these would be left to PyTorch. See test_convert_choice.py."""
    monkeypatch.setattr(layer_choice, "is_faster_in_pytorch", lambda call: False)


def made(kind=nn.LSTM, **options):
    torch.manual_seed(0)
    return kind(INPUTS, HIDDEN, **options)


def pair(make=made, **options):
    return convert(make(**options)), make(**options)


def sequence(seed=0):
    return leaf(STEPS, BATCH, INPUTS, seed=seed)


def state_for(layer, *batch):
    cells = layer.num_layers * (1 + layer.bidirectional)
    h = leaf(cells, *batch, layer.proj_size or HIDDEN, seed=1)
    return (h, leaf(cells, *batch, HIDDEN, seed=2)) if layer.mode == "LSTM" else h


def tensors(results):
    return [part for part in flatten(results) if part is not None and part.is_floating_point()]


def outcome(model, call, leaves=()):
    torch.manual_seed(1)
    results = tensors(call(model))
    learning = [*leaves, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return results, torch.autograd.grad(weighted_sum(results), learning), torch.rand(1)


def assert_alike(models, call, leaves=(), repeats=1):
    """In results, in gradients, and in the random numbers that are left."""
    for _ in range(repeats):
        got, want = (outcome(model, call, leaves) for model in models)
        assert_close(got, want)
        assert [result.stride() for result in got[0]] == [result.stride() for result in want[0]]


def paths(model, *args, **kwargs):
    return [record.path for record in rnnx.explain(model, *args, **kwargs)]


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.layer, self.out = made(kind), nn.Linear(HIDDEN, 2)

    def forward(self, x):
        return self.out(self.layer(x)[0])


LAYERS = {
    "lstm": {},
    "deep": {"num_layers": 3, "dropout": 0.4, "bidirectional": True, "batch_first": True},
    "projected": {"proj_size": 3, "num_layers": 2, "bias": False},
    "gru": {"kind": nn.GRU, "num_layers": 2, "bidirectional": True},
    "gru with dropout": {"kind": nn.GRU, "num_layers": 2, "dropout": 0.5, "batch_first": True},
    "tanh": {"kind": nn.RNN},
    "relu": {"kind": nn.RNN, "nonlinearity": "relu", "bias": False, "batch_first": True},
}


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("form", ["padded", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_and_form_of_input(name, form, has_state):
    models, x = pair(**LAYERS[name]), sequence()
    hx = state_for(models[0], *[BATCH] * (form != "unbatched")) if has_state else None
    given = {
        "padded": lambda: x.transpose(0, 1).contiguous() if models[0].batch_first else x,
        "unbatched": lambda: x[:, 0],
        "sorted": lambda: rnn.pack_padded_sequence(x, sorted(LENGTHS, reverse=True)),
        "unsorted": lambda: rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False),
    }[form]
    assert paths(models[0], given(), hx) == ["fused"]
    assert_alike(models, lambda model: model(given(), hx=hx), [x, *tensors(hx)], repeats=4)
    with torch.no_grad():
        for _ in range(4):
            got, want = (model.eval()(input=given(), hx=hx) for model in models)
            assert type(got[0]) is type(want[0])
            assert_close(tensors(got), tensors(want))


def test_shapes_lengths_and_data_may_change_at_every_call():
    models = pair(kind=nn.GRU, bidirectional=True)
    for seed, (steps, batch) in enumerate([(7, 5), (7, 5), (3, 5), (7, 2), (7, 5), (1, 1), (9, 6), (7, 5)] * 2):
        x, lengths = leaf(steps, batch, INPUTS, seed=seed), 1 + (seed + 3 * torch.arange(batch)) % steps
        assert_alike(models, lambda model: model(x), [x])  # noqa: B023
        assert_alike(models, lambda model: model(rnn.pack_padded_sequence(x, lengths, False, False)), [x])  # noqa: B023


def test_the_model_keeps_its_classes_parameters_and_names():
    model = Tagger()
    before, names, text = dict(model.named_parameters()), set(vars(model.layer)), repr(model)
    assert convert(convert(model)) is model and type(model.layer) is nn.LSTM and repr(model) == text
    assert all(before[name] is value for name, value in model.named_parameters())
    assert list(model.state_dict()) == list(before)
    assert list(inspect.signature(model.layer.forward).parameters) == ["input", "hx"]
    assert [record[:2] for record in rnnx.explain(model, sequence())] == [("layer", "fused")]
    assert revert(revert(model)) is model and set(vars(model.layer)) == names
    assert not paths(model, sequence()) and b"rnnx" not in pickle.dumps(model)


@pytest.mark.parametrize("function", [convert, revert])
def test_only_pytorchs_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"takes a torch.nn.Module; got LSTM"):
        function(rnnx.nn.LSTM(2, 2))


@pytest.mark.parametrize("learns", [False, True])
def test_any_write_to_a_weight_is_seen(learns):
    models, x = pair(), sequence()
    writes = [
        lambda layer: layer.weight_hh_l0.data.mul_(2),
        lambda layer: layer.weight_ih_l0.detach().numpy().fill(0.1),
        lambda layer: setattr(layer.bias_hh_l0, "data", torch.ones(4 * HIDDEN)),
        lambda layer: setattr(layer.weight_hh_l0, "data", layer.weight_hh_l0.data.T.contiguous().T),
        lambda layer: setattr(layer, "weight_ih_l0", nn.Parameter(torch.eye(4 * HIDDEN + 1, INPUTS)[1:])),
        lambda layer: setattr(layer, "bias_ih_l0", layer.bias_hh_l0),
        lambda layer: layer.share_memory().flatten_parameters(),
        lambda layer: layer.weight_hh_l0.requires_grad_(False),
    ]
    for write in writes:
        for model in models:
            write(model)
        if learns:
            assert_alike(models, lambda model: model(x), [x], repeats=4)
        for _ in range(4):
            with torch.inference_mode():
                assert_close(*(model(x) for model in models))


def test_training_with_clipping_and_a_shared_layer():
    def losses(layer):
        model = nn.ModuleList([layer, layer])
        adam, found = torch.optim.Adam(model.parameters(), 0.01), []
        for seed in range(6):
            y, state = model[0](sequence(seed).detach())
            loss = F.relu(y, inplace=layer is converted).sum() + model[1](sequence(9), state)[1][1].square().sum()
            adam.zero_grad(set_to_none=seed % 2)
            loss.backward()
            found += [loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5), layer.bias_ih_l0.grad.clone()]
            adam.step()
        return found

    converted, plain = pair()
    assert_close(losses(converted), losses(plain))


def test_results_outlive_later_calls():
    (layer, plain), inputs = pair(), [sequence(seed) for seed in range(6)]
    with torch.no_grad():
        assert_close([layer(x) for x in inputs], [plain(x) for x in inputs])
    assert_alike((layer, plain), lambda model: [model(x) for x in inputs], inputs)


def test_hooks_run_once_and_may_change_things():
    def hooked():
        layer = made()
        layer.register_forward_pre_hook(lambda _, args: (2 * args[0],))
        layer.register_forward_hook(lambda _, args, output: (output[0] + 1, output[1]))
        layer.weight_hh_l0.register_hook(lambda gradient: 3 * gradient)
        return layer

    x = sequence()
    assert_alike(pair(hooked), lambda model: model(x), [x])
    assert paths(convert(hooked()), x) == ["fused"]


def pruned(layer, name):
    return library("torch.nn.utils.prune").l1_unstructured(layer, name, 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize(
    "apply",
    [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm, pruned],
)
def test_computed_weights(apply, converts_first):
    layer = apply(convert(made()), "weight_hh_l0") if converts_first else convert(apply(made(), "weight_hh_l0"))
    x = sequence()
    assert_alike((layer, apply(made(), "weight_hh_l0")), lambda model: model(x), [x], repeats=4)
    assert paths(layer, x) == ["fused"]


class WeightDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = made()
        self.module.flatten_parameters = lambda: None
        self.module.register_parameter("raw", nn.Parameter(self.module._parameters.pop("weight_hh_l0").data))

    def forward(self, *args):
        self.module.weight_hh_l0 = F.dropout(self.module.raw, 0.5, self.training)
        return self.module.forward(*args)


class Scaled(nn.LSTM):
    def forward(self, x, scale=2):
        y, state = super().forward(rnn.pack_padded_sequence(scale * x, LENGTHS, enforce_sorted=False))
        return rnn.pad_packed_sequence(y)[0], state


class Direct(nn.GRU):
    def forward(self, x):
        weights = [F.dropout(weight, 0.3) for weight in self._flat_weights]
        return torch._VF.gru(x, x.new_ones(1, BATCH, HIDDEN), weights, True, 1, 0.0, self.training, False, False)


def patched():
    layer = made()
    layer.forward = functools.partial(nn.LSTM.forward, layer, hx=state_for(layer, BATCH))
    return layer


@pytest.mark.parametrize("make", [WeightDrop, lambda: made(Scaled), lambda: made(Direct), patched])
def test_a_layer_with_code_of_its_own(make):
    models, x = pair(make), sequence()
    assert paths(models[0], x) == ["fused"]
    assert_alike(models, lambda model: model(x), [x], repeats=4)
    assert_alike((revert(models[0]), models[1]), lambda model: model(x), [x])


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replica(layer):
    twin = layer._replicate_for_data_parallel()
    for name, parameter in layer.named_parameters():
        setattr(twin, name, parameter.clone())
    return twin


@pytest.mark.parametrize("kind", [nn.LSTM, Scaled])
@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save, copy.copy, replica])
def test_a_copy_is_converted_and_has_its_own_settings(clone, kind):
    (layer, plain), x = pair(kind=kind, num_layers=2, dropout=0.5), sequence()
    layer(x)
    twin = clone(layer).eval()
    assert layer.training and paths(twin, x) == ["fused"]
    assert_close(twin(x), plain.eval()(x))
    assert not paths(revert(twin), x) and paths(layer, x) == ["fused"]


@pytest.mark.parametrize("make", [Tagger, patched])
def test_a_pickle_names_only_public_modules(make):
    data = pickle.dumps(convert(make()))
    named = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("rnnx")}
    assert named == {"rnnx.interop"} and paths(pickle.loads(data), sequence()) == ["fused"]


def test_a_copy_of_a_parametrized_layer_has_its_own_weights():
    layer, x = convert(nn.utils.parametrizations.weight_norm(made().requires_grad_(False), "weight_hh_l0")), sequence()
    twin, before = copy.deepcopy(layer), layer(x)
    layer.bias_hh_l0.data.add_(1)
    assert_close(twin(x), before)


def test_a_layer_and_its_graph_are_freed():
    layer, x = convert(made()), sequence()
    for _ in range(4):
        layer(x)[0].sum().backward()
    references = [weakref.ref(value) for value in (layer, layer.weight_hh_l0, x, layer(x)[0])]
    del layer, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_another_precision():
    models, x = pair(kind=nn.GRU), sequence().double()
    assert paths(models[0].double(), x) == ["fused"]
    assert_close(models[0](x), models[1].double()(x), 1e-12)
    assert torch.autograd.gradcheck(lambda x: models[0](x)[1], [x[:3, :2]], check_batched_grad=True)
    assert paths(models[0].bfloat16(), x.bfloat16()) == ["pytorch"]
    assert torch.equal(models[0](x.bfloat16())[0], models[1].bfloat16()(x.bfloat16())[0])


def test_autocast():
    models, x = pair(kind=nn.GRU), sequence()
    with torch.autocast("cpu"):
        assert "autocast" in rnnx.explain(models[0], x)[0].reason
        assert torch.equal(*(model(x)[0] for model in models))


@pytest.mark.parametrize("name", ["lstm", "gru with dropout"])
def test_a_gradient_of_a_gradient(name):
    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
        return gradient.contiguous()

    x = sequence()
    assert_alike(pair(**LAYERS[name]), penalty, [x])


def test_a_second_backward_pass():
    for layer in pair():
        for _ in range(4):
            loss = layer(x := sequence())[0].sum()
            (first,) = torch.autograd.grad(loss, x, retain_graph=True)
            assert_close(torch.autograd.grad(2 * loss, x)[0], 2 * first)
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()


def test_a_write_before_the_backward_pass_is_refused_and_a_move_is_not():
    (layer, plain), x = pair(), sequence()
    assert_alike((layer, plain), lambda model: (model(x), model.share_memory())[0], [x])
    loss = layer(x)[0].sum()
    nn.init.zeros_(layer.weight_hh_l0)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    models, x = pair(**LAYERS["gru with dropout"]), sequence()
    for model in models:
        torch.manual_seed(1)
        library("torch.utils.checkpoint").checkpoint(model, x, use_reentrant=reentrant)[0].square().sum().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


def test_functional_transforms():
    def results(layer):
        weights = {name: 2 * value for name, value in layer.named_parameters()}
        with torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))[0]
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        jacobian = torch.autograd.functional.jacobian(lambda x: layer(x)[1], x, vectorize=True)
        gradient = torch.func.grad(lambda x: layer(x)[0].sum())(x)
        return tangent, jacobian, gradient, torch.func.functional_call(layer, weights, x), layer(x)

    x = sequence()
    assert_close(*map(results, pair(kind=nn.GRU)))


def test_a_mode_sees_pytorchs_operations():
    def flops(layer):
        with library("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
            layer(sequence())
        return counter.get_total_flops()

    converted, plain = pair(kind=nn.GRU)
    assert flops(converted) == flops(plain) > 0
    with torch.device("cpu"):
        assert paths(converted, sequence()) == ["fused"]
    assert converted.to("meta")(sequence().to("meta"))[0].is_meta


def scripted(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def through_onnx(model, x):
    torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    assert type(model.layer).__name__.encode() in file.getvalue()
    session = library("onnxruntime").InferenceSession(file.getvalue())
    return lambda x: session.run(None, {"x": x.numpy()})[0]


GRAPHS = {
    "trace": torch.jit.trace,
    "script": scripted,
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager"),
    "onnx": through_onnx,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "kind"), [*itertools.product(GRAPHS, [nn.LSTM]), ("script", nn.GRU), ("script", nn.RNN)]
)
def test_a_graph_is_made_as_before(name, kind):
    (model, plain), x = pair(Tagger, kind=kind), sequence().detach()
    graph = GRAPHS[name](model.eval(), x)
    assert_close(graph(2 * x), plain(2 * x))
    assert paths(model, x) == ["fused"]


def test_a_compiled_model_runs_its_layer_on_rnnx():
    (model, plain), x, nodes = pair(Tagger), sequence(), []
    model.layer.register_forward_hook(lambda _, args, output: nodes.append(output[0].grad_fn))
    assert_alike((torch.compile(model, backend="eager"), plain), lambda model: model(x), [x])
    assert isinstance(nodes[0], torch.autograd.function.BackwardCFunction)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dynamic_quantisation(kind):
    got, want = (torch.ao.quantization.quantize_dynamic(model) for model in pair(Tagger, kind=kind))
    assert type(got.layer) is type(want.layer) is not kind
    assert torch.equal(got(sequence()), want(sequence()))


def test_data_parallel_wrappers(tmp_path):
    (model, plain), x = pair(Tagger), sequence()
    assert_alike((nn.DataParallel(model), plain), lambda model: model(x))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for each in (nn.parallel.DistributedDataParallel(model), plain):
            for _ in range(4):
                each(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, plain)))


def test_rnnx_copies_a_converted_layer_and_fuses_it():
    (layer, plain), x = pair(), sequence()
    assert_close(from_torch(layer)(x.detach().numpy()), plain(x))
    assert_close(rnnx.interop.fuse(layer)(x), plain(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_cell_that_calls_a_converted_layer_still_fuses(kind):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = made(kind)

        def forward(self, x, h):
            return self.layer(x[None], (h[None], h[None]) if kind is nn.LSTM else h[None])[0][0]

    layers, x = [rnnx.interop.fuse(cell, HIDDEN) for cell in pair(Cell)], sequence()
    assert paths(layers[0], x) == ["fused"]
    assert_alike(layers, lambda layer: layer(x), [x])


@pytest.mark.parametrize("wrap", [convert, rnnx.interop.fuse])
def test_an_input_and_a_weight_can_be_resized_after_a_call(wrap):
    plain, layer, x = made(), wrap(made()), sequence().detach().clone()
    layer(x)[0].sum().backward()
    x.resize_(2 * STEPS, BATCH, INPUTS).normal_()
    storage = layer.weight_hh_l0.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    with pytest.raises((RuntimeError, ValueError), match="storage"):
        layer(x)
    storage.resize_(size)
    layer.load_state_dict(plain.state_dict())
    assert_close(layer(x), plain(x))


def attempt(layer, call):
    try:
        return [tuple(result.shape) for result in tensors(call(layer, sequence()))]
    except Exception as error:
        return type(error), str(error)


BAD_CALLS = {
    "nothing": lambda layer, x: layer(),
    "a keyword": lambda layer, x: layer(x, state=None),
    "a list": lambda layer, x: layer([x]),
    "an array": lambda layer, x: layer(x.detach().numpy()),
    "four axes": lambda layer, x: layer(x[None]),
    "features": lambda layer, x: layer(x[..., 1:]),
    "float64": lambda layer, x: layer(x.double()),
    "integers": lambda layer, x: layer(x.long()),
    "no steps": lambda layer, x: layer(x[:0]),
    "no rows": lambda layer, x: layer(x[:, :0]),
    "sparse": lambda layer, x: layer(x.to_sparse()),
    "another device": lambda layer, x: layer(x.to("meta")),
    "a state's batch": lambda layer, x: layer(x, state_for(layer, BATCH + 1)),
    "an unbatched state": lambda layer, x: layer(x, state_for(layer)),
    "a batched state": lambda layer, x: layer(x[:, 0], state_for(layer, 1)),
    "a state's dtype": lambda layer, x: layer.double()(x.double(), state_for(layer, BATCH)),
    "one tensor": lambda layer, x: layer(x, torch.zeros(1, BATCH, HIDDEN)),
    "a pair": lambda layer, x: layer(x, [torch.zeros(1, BATCH, HIDDEN)] * 2),
    "half a pair": lambda layer, x: layer(x, (torch.zeros(1, BATCH, HIDDEN), None)),
    "packed features": lambda layer, x: layer(rnn.pack_padded_sequence(x[..., 1:], [7] * BATCH)),
    "too few positions": lambda layer, x: layer(rnn.PackedSequence(x[0], torch.tensor([4, 3]))),
}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_gets_pytorchs_own_answer(name, kind):
    converted, plain = pair(kind=kind)
    for _ in range(4):
        converted(sequence())
    assert attempt(converted, BAD_CALLS[name]) == attempt(plain, BAD_CALLS[name])
