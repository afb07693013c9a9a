"""Things that users store, and how each goes on once it is opened. The archives name this module and its classes.

`make_samples.py` runs this on a release, so it uses only that release's public names.
"""

import collections
import functools
import operator

import numpy as np

import rnnx
from rnnx import data, interop, nn, optim
from rnnx.optim import lr_scheduler

# `make()` gives the object, and `use(object)` the arrays that come of working on with it.
Sample = collections.namedtuple("Sample", "make use")


def wave(*shape):
    """The same numbers in every version of NumPy."""
    return np.sin(1.7 * np.arange(1, 1 + np.prod(shape, dtype=int))).reshape(shape).astype(np.float32)


def leaves(value):
    if isinstance(value, (tuple, list)):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def copies(*values):
    return [np.array(leaf.detach().numpy() if hasattr(leaf, "detach") else leaf) for leaf in leaves(values)]


X, IDS, LENGTHS = wave(4, 2, 3), np.array([[1, 2], [3, 0], [4, 0], [2, 1]]), [4, 2]


class Minimal(nn.Cell):
    def __init__(self, inputs, hidden, leak=0.5):
        super().__init__(state_size=(hidden, (2, hidden)), output_size=hidden)
        self.mix, self.leak = nn.Linear(inputs + hidden, hidden), leak
        self.register_buffer("scale", rnnx.tensor(wave(hidden)))

    def forward(self, x, state):
        h, memory = state
        h = self.leak * h + self.mix(rnnx.cat([x, h], -1)).tanh()
        return h * self.scale + memory.sum(1), (h, self.leak * memory + h[:, None])


class Holder(nn.Module):
    """Every container, a tied weight, a frozen one, and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.listed = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.named = nn.ModuleDict({"head": nn.Linear(3, 3), "same": nn.Identity()})
        self.gains = nn.ParameterList([wave(3), nn.Parameter(wave(3), requires_grad=False)])
        self.named["head"].weight = self.listed[0].weight
        self.register_buffer("shift", rnnx.tensor(wave(3)), persistent=False)

    def forward(self, x):
        for layer in (*self.listed, *self.named.values()):
            x = layer(x).tanh()
        return x * self.gains[0] + self.gains[1] + self.shift


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2)
        self.advance = rnnx.capture(self.gru.step)

    @rnnx.capture
    def whole(self, x):
        return self.gru(x)[0]


def doubling(module, args, output):
    return 2 * output


def hooked():
    model = nn.Sequencer(nn.Linear(3, 3), nn.GRUCell(3, 2))
    model.handle = model[0].register_forward_hook(doubling)
    return model


def twinned(model, x):
    """A BiSequencer makes its second direction from the constructor's arguments that were kept."""
    return model(x), nn.BiSequencer(model)(x)


def unhooked(model, x):
    before = model(x)
    copy = rnnx.tensor(before[0].numpy())
    model.handle.remove()
    return copy, model(x)


def on(*args, **kwargs):
    return lambda model: model(*args, **kwargs)


def update(model, call, optimizer):
    rnnx.manual_seed(1)
    optimizer.zero_grad()
    outputs = leaves(call(model))
    sum((y * wave(*y.shape)).sum() for y in outputs).backward()
    optimizer.step()
    return outputs


def train(model, call):
    """The outputs, the weights after an update, and the outputs in eval mode."""
    first = copies(update(model, call, optim.SGD(model.parameters(), lr=0.1)))
    return [*first, *copies(list(model.state_dict().values()), call(model.eval()))]


def module(make, call, first_call=None):
    """It is stored after use, so with its gradients and whatever it has cached."""

    def used():
        model = make()
        update(model, first_call or call, optim.SGD(model.parameters(), lr=0.1))
        return model

    def use(model):
        return copies([parameter.grad for parameter in model.parameters()], train(model, call))

    return Sample(used, use)


def sequence(make, x=X):
    return module(make, on(x, lengths=LENGTHS))


def pointwise():
    activations = nn.Tanh(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Dropout(0.3), nn.ReLU()
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4, 0.1), nn.RMSNorm(4, 0.2), *activations, nn.LogSoftmax(0))


def tagger():
    block = nn.Residual(nn.CausalConv(3, 3, 2, groups=3), nn.BatchNorm1d(3), nn.LockedDropout(0.3))
    return nn.Sequencer(nn.Embedding(5, 3, padding_idx=0), block, nn.LSTMCell(3, 2), nn.Linear(2, 5), mask_zero=True)


def forbidding():
    crf = nn.CRF(3)
    crf.transitions[0, 2].fill_(-np.inf)
    return crf


def imported():
    """A layer from ONNX, of a class that rnnx does not export."""
    from onnx import helper, numpy_helper

    weights = {"W": wave(1, 8, 3), "R": wave(1, 8, 2), "h": wave(1, 1, 2)}
    node = helper.make_node(
        "LSTM", ["X", "W", "R", "", "", "h"], ["Y"], hidden_size=2, direction="reverse", clip=0.7, input_forget=1
    )
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return interop.from_onnx(helper.make_model(helper.make_graph([node], "lstm", [], [], stored)))["Y"]


NOISE = {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3}
MODULES = {
    "pointwise": module(pointwise, on(X[0])),
    "containers": module(Holder, on(X)),
    "conv1d": module(
        lambda: nn.Sequential(nn.Conv1d(2, 4, 2, padding=1, padding_mode="reflect"), nn.BatchNorm1d(4, momentum=None)),
        on(X),
    ),
    "conv2d": module(
        lambda: nn.Sequential(nn.Conv2d(2, 4, 2, (2, 1), groups=2), nn.GroupNorm(2, 4)), on(wave(1, 2, 4, 3))
    ),
    "crf": module(forbidding, on(X, IDS % 2, lengths=LENGTHS)),
    "lstm": sequence(lambda: nn.LSTM(3, 3, 2, dropout=0.3, bidirectional=True, proj_size=2)),
    "lstm_options": sequence(lambda: nn.LSTM(3, 2, peephole=True, layer_norm=True, activation="softsign", **NOISE)),
    "gru": sequence(lambda: nn.GRU(3, 2, batch_first=True, reset_after=False, recompute=True), X.swapaxes(0, 1)),
    "rnn": sequence(lambda: nn.RNN(3, 2, bias=False, activation=rnnx.tanh, dtype="float64"), X.astype(float)),
    "cell": module(lambda: nn.RNNCell(3, 2, nonlinearity="relu"), on(X[0], wave(2, 2))),
    "sequencer": sequence(tagger, IDS),
    "bisequencer": sequence(lambda: nn.BiSequencer(nn.GRUCell(3, 2), merge="sum")),
    "users_cell": module(lambda: nn.Sequencer(Minimal(3, 2, leak=0.9)), functools.partial(twinned, x=X)),
    "remembering_layer": sequence(lambda: nn.LSTM(3, 2).remember()),
    "remembering_members": sequence(lambda: nn.Sequencer(nn.CausalConv(3, 3, 3), nn.GRU(3, 2)).remember("train")),
    "hooks": module(hooked, functools.partial(unhooked, x=X), on(X)),
    "from_onnx": sequence(imported),
}


def tensors():
    leaf = rnnx.tensor(wave(2, 3), requires_grad=True)
    (leaf**2).sum().backward()
    others = [rnnx.tensor(IDS), rnnx.tensor(IDS > 1), rnnx.tensor(wave(3), "float64"), leaf.T[1:], nn.Parameter(wave())]
    return leaf, *others


def use_tensors(stored):
    stored[0].sum().backward()
    kinds = [(tensor.requires_grad, isinstance(tensor, nn.Parameter), tensor.dtype.itemsize) for tensor in stored]
    return copies(stored, stored[0].grad, np.array(kinds))


def warm_up(step):
    return min(1, (step + 1) / 8)


# An optimiser's name and options, and its schedulers'.
RECIPES = {
    "sgd": ("SGD", {"momentum": 0.9, "nesterov": True}, {"LambdaLR": {"lr_lambda": warm_up}}),
    "rmsprop": (
        "RMSprop",
        {"momentum": 0.5, "centered": True},
        {"StepLR": {"step_size": 2}, "ExponentialLR": {"gamma": 0.9}},
    ),
    "adam": (
        "Adam",
        {"amsgrad": True, "weight_decay": 0.1},
        {"CosineAnnealingLR": {"T_max": 9}, "ReduceLROnPlateau": {"patience": 1}},
    ),
    "adamw": ("AdamW", {}, {"OneCycleLR": {"max_lr": 0.1, "total_steps": 10}}),
}


def new_run(recipe):
    kind, options, schedules = RECIPES[recipe]
    model = nn.Sequencer(nn.GRUCell(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    groups = [{"params": model[0].parameters(), "lr": 0.02, "name": "cell"}, {"params": model[2].parameters()}]
    optimizer = getattr(optim, kind)(groups, lr=0.05, **options)
    return model, optimizer, [getattr(lr_scheduler, name)(optimizer, **own) for name, own in schedules.items()]


def go_on(run):
    """Three updates. Returns their outputs and rates, and the last weights."""
    (model, optimizer, schedulers), seen = run, []
    for _ in range(3):
        seen += copies(update(model, on(X), optimizer))
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        seen.append(np.log([group["lr"] for group in optimizer.param_groups]))
    return [*seen, *copies(list(model.state_dict().values()))]


def begun_run(recipe):
    run = new_run(recipe)
    go_on(run)
    return run


def save_run(path, recipe):
    model, optimizer, schedulers = begun_run(recipe)
    extra = {"schedulers": [scheduler.state_dict() for scheduler in schedulers], "mean": wave(3), "epoch": 3}
    rnnx.save(path, model, optimizer, extra)


def use_file(path, recipe):
    run = model, optimizer, schedulers = new_run(recipe)
    extra = rnnx.load(path, model, optimizer)
    for scheduler, state in zip(schedulers, extra["schedulers"], strict=True):
        scheduler.load_state_dict(state)
    return copies(extra["mean"], extra["epoch"], go_on(run))


@rnnx.capture
def decorated(x):
    return x.tanh() * 2


def use_captured(stored):
    model, function, by_name = stored
    state, seen = None, []
    with rnnx.no_grad():
        for frame in X:
            y, state = model.advance(frame, state)
            seen += copies(y, model.whole(X), function(frame), by_name(frame))
    return seen


def captured():
    stored = Streaming(), rnnx.capture(rnnx.sigmoid), decorated
    use_captured(stored)
    return stored


def use_fused(layers):
    import torch

    seen = []
    for layer in layers:
        x = torch.tensor(X).transpose(0, 1) if layer.batch_first else torch.tensor(X)
        sgd = torch.optim.SGD(layer.parameters(), lr=0.1)
        sgd.zero_grad()
        y, state = layer(x, lengths=LENGTHS)
        y.square().sum().backward()
        sgd.step()
        seen += copies(y, state, list(layer.state_dict().values()), np.array(list(layer.state_dict())))
    return seen


def fused():
    import torch

    from tests.data.torch_cell import Leaky

    torch.manual_seed(0)
    layers = [
        interop.fuse(Leaky(), 2, reverse=True),
        interop.fuse(torch.nn.GRUCell(3, 2)),
        interop.fuse(torch.nn.LSTM(3, 2, 2, batch_first=True, bidirectional=True)),
    ]
    use_fused(layers)
    return layers


def text():
    return (
        data.Vocabulary("abracadabra", min_count=2),
        data.Vocabulary("abc", unknown=None),
        data.Streams(range(20), 2, 4),
    )


def use_text(stored):
    common, closed, streams = stored
    return copies(common.encode("cobra"), common.decode([0, 1, 2]), closed.encode("cab"), len(closed), list(streams))


# Functions and classes, which a model may hold as attributes: at least one of each module that had any.
REFERENCES = """tanh abs sum max min all any pow round clamp view cat matmul einsum rsqrt cumsum add std gather split
    zeros randn from_numpy sort Function Tensor DeviceError capture explain save manual_seed no_grad use device
    nn.LSTM nn.Cell nn.Module nn.Parameter nn.Linear nn.mse_loss nn.ctc_loss nn.detach_state nn.functional.gelu
    nn.functional.elu nn.functional.softplus nn.functional.pad nn.functional.conv1d nn.functional.one_hot
    nn.init.zeros_ optim.Adam optim.clip_grad_norm_ interop.fuse interop.from_keras interop.from_onnx
    interop.from_torch interop.to_onnx data.pad distributed.init Tensor.float Tensor.neg Tensor.split Tensor.clamp_min
    Tensor.detach Tensor.to Tensor.zero_"""


def references():
    return [operator.attrgetter(name)(rnnx) for name in REFERENCES.split()]


def use_references(stored):
    return copies([found is wanted for found, wanted in zip(stored, references(), strict=True)])


def results():
    """Named tuples and the like, which a program may keep."""
    lstm = nn.LSTM(3, 2)
    return rnnx.tensor(X).topk(2), lstm.load_state_dict({}, strict=False), rnnx.explain(lstm, X), rnnx.device()


def use_results(stored):
    best, mismatch, explanation, device = stored
    return copies(best.values, best.indices, mismatch.missing_keys, explanation[0].name, device is rnnx.device())


SAMPLES = {
    "references": Sample(references, use_references),
    "results": Sample(results, use_results),
    **MODULES,
    **{recipe: Sample(functools.partial(begun_run, recipe), go_on) for recipe in RECIPES},
    "tensors": Sample(tensors, use_tensors),
    "captured": Sample(captured, use_captured),
    "fused": Sample(fused, use_fused),
    "text": Sample(text, use_text),
}
# A pickle differs between backends in the device that it names, and in what a module has cached.
BY_BACKEND = {
    "numpy": list(SAMPLES),
    "cpu": ["tensors", "lstm", "sequencer", "users_cell", "remembering_layer", "adam", "captured", "fused"],
}
