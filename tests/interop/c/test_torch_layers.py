"""Layers from `fuse` and `convert` are exported as PyTorch computes them."""

import pytest

from rnnx import interop
from tests.helpers import assert_close, library, normal
from tests.interop.c.common import STEPS, run

torch = library("torch")
X = normal(STEPS, 1, 5)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.drop = torch.nn.Linear(5, 7), torch.nn.Dropout(0.5)

    def forward(self, x, state, context=None):
        key, value = self.drop(self.project(x)).split([3, 4], -1)
        matrix = 0.9 * state[0] + key[:, :, None] * value[:, None] + (0 if context is None else context[:, None])
        return torch.einsum("bk,bkv->bv", key.softmax(-1), matrix), (matrix,)


def normed():
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(5, 6), "weight_hh_l0")


LAYERS = {
    "cell": lambda **options: interop.fuse(Memory(), ((3, 4),), output_size=4, **options),
    "built-in cell": lambda: interop.fuse(torch.nn.LSTMCell(5, 6)),
    "fused layer": lambda: interop.fuse(torch.nn.LSTM(5, 6, 2, dropout=0.5, proj_size=3)),
    "converted": lambda: interop.convert(normed()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_as_c_and_as_onnx(name, tmp_path):
    layer = LAYERS[name]()
    interop.to_c(layer, tmp_path / "model.c")
    interop.to_onnx(layer, tmp_path / "model.onnx", example=torch.tensor(X))
    assert all(module.training for module in layer.modules())
    want = layer.eval()(torch.tensor(X))[0]
    assert_close(run(tmp_path, X), want.reshape(-1), 1e-5)
    assert_close(library("onnxruntime").InferenceSession(tmp_path / "model.onnx").run(["y"], {"x": X}), [want], 1e-5)


def test_onnx_takes_a_reversed_layer_with_a_context(tmp_path):
    layer, x, context = LAYERS["cell"](reverse=True, batch_first=True).eval(), normal(2, 6, 5), normal(2, 4)
    interop.to_onnx(layer, tmp_path / "model.onnx", example=x, context=context)
    got = library("onnxruntime").InferenceSession(tmp_path / "model.onnx").run(["y"], {"x": x, "context": context})
    assert_close(got, layer(torch.tensor(x), context=torch.tensor(context))[:1], 1e-5)


class Noisy(torch.nn.Module):
    def forward(self, x, h):
        return h + x + torch.randn_like(h)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x, h):
        self.calls += 1
        return h + x * self.calls


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: LAYERS["cell"](reverse=True), "Memory .*looks ahead"),
        (lambda: interop.convert(torch.nn.GRU(5, 3, bidirectional=True)), "GRU .*looks ahead"),
        (lambda: interop.fuse(Noisy(), 5), "Noisy .*random numbers"),
        (lambda: interop.fuse(Counting(), 5), "Counting .*calls"),
        (lambda: torch.nn.Linear(5, 3), "from fuse or convert; got Linear"),
    ],
)
def test_refusals(make, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        interop.to_c(make(), tmp_path / "model.c", example=X)
    assert not list(tmp_path.iterdir())
