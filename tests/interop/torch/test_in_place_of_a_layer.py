"""A layer from `fuse` takes what PyTorch's own layers take, and goes where they go."""

import copy
import io

import pytest

from rnnx.interop import fuse
from tests.helpers import assert_close, library
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    assert_same,
    flags,
    leaf,
    nn,
    own_loop,
    peephole,
    sequence,
    torch,
)

rnn = nn.utils.rnn
LENGTHS = torch.tensor([2, 5, 2])
pytestmark = pytest.mark.filterwarnings("ignore")


def packed(x):
    return rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_packed_sequence_and_hx_on_pytorchs_layer(batch_first, is_sorted):
    module, x = nn.GRU(INPUTS, HIDDEN, 2, bidirectional=True, batch_first=batch_first), sequence()
    hx, given = leaf(4, BATCH, HIDDEN), rnn.pack_padded_sequence(x, [5, 2, 2]) if is_sorted else packed(x)
    given = given._replace(data=given.data.detach().requires_grad_())
    (y, h), (want, last) = fuse(module)(given, hx=hx), module(given, hx=hx)
    assert all(ours is theirs for ours, theirs in zip(y[1:], given[1:], strict=True))
    assert_same([y.data, h], [want.data, last], [given.data, hx, *module.parameters()])


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"batch_first": True}])
def test_a_packed_sequence_and_hx_on_a_cell(options):
    layer, x, hx = peephole(**options), sequence(), (leaf(BATCH, HIDDEN), leaf(BATCH, HIDDEN, seed=1))
    y, state = layer(packed(x), hx=hx)
    want = own_loop(layer, x, hx, mask=torch.arange(len(x))[:, None] < LENGTHS)
    assert_same([rnn.pad_packed_sequence(y)[0], state], want, [x, *hx, *layer.parameters()])


def test_hx_is_another_name_for_the_state():
    layer, x, hx = fuse(nn.GRUCell(INPUTS, HIDDEN)), sequence(), leaf(BATCH, HIDDEN)
    assert_close(layer.step(x[0], hx=hx)[0], layer.module(x[0], hx))
    with pytest.raises(TypeError, match="both a state and hx"):
        layer(x, hx, hx=hx)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.layer(x)[0]
        return rnn.pad_packed_sequence(self.layer(rnn.pack_padded_sequence(x, lengths))[0])[0]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_graph_of_a_fused_layer_takes_any_number_of_steps(is_packed):
    module = nn.LSTM(INPUTS, HIDDEN, bidirectional=True)
    example, other = (
        (leaf(steps, BATCH, INPUTS).detach(), *[torch.tensor([steps, 3, 1])] * is_packed) for steps in (4, 9)
    )
    model, want, names = Model(fuse(module)), Model(module)(*other), ["x", "lengths"][: len(example)]
    assert_close(torch.jit.trace(model, example)(*other), want)
    torch.onnx.export(model, example, file := io.BytesIO(), input_names=names, dynamic_axes={"x": [0]}, dynamo=False)
    session = library("onnxruntime").InferenceSession(file.getvalue())
    assert_close(session.run(None, {name: value.numpy() for name, value in zip(names, other, strict=True)})[0], want)


def quantised(module):
    return torch.ao.quantization.quantize_dynamic(Model(copy.deepcopy(module))).layer


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_quantised_layer_gives_what_it_gave_unfused(kind, bidirectional):
    module, x = kind(INPUTS, HIDDEN, 2, bidirectional=bidirectional), sequence().detach()
    layer, want = quantised(fuse(module)), quantised(module)
    assert type(layer.module) is type(want)
    assert_close(layer(x), want(x), 0)
    assert_close(layer(packed(x))[0].data, want(packed(x))[0].data, 0)
    assert_close(layer(x, lengths=LENGTHS), fuse(module)(x, lengths=LENGTHS), 0.05)
    if bidirectional:
        with pytest.raises(ValueError, match="takes only lengths"):
            layer(x, **flags())
    else:
        assert_close(layer(x, **flags()), fuse(module)(x, **flags()), 0.05)
        assert_close(layer.step(x[0])[0], want(x[:1])[0][0], 0)


@pytest.mark.parametrize("make", [peephole, lambda: (torch.manual_seed(0), fuse(nn.LSTMCell(INPUTS, HIDDEN)))[1]])
def test_a_quantised_cell_runs_in_its_own_loop(make):
    layer, x = quantised(make()), sequence().detach()
    state, outputs = (torch.zeros(BATCH, HIDDEN),) * 2, []
    for frame in x:
        state = layer.module(frame, state)
        outputs.append(state[0])
    assert_close(layer(x), (torch.stack(outputs), state))
    assert "Quantized" in repr(layer)
    assert_close(layer(x, lengths=LENGTHS), make()(x, lengths=LENGTHS), 0.05)
