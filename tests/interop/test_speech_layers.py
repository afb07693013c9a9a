"""Convolutions and batch norm, from PyTorch and to ONNX."""

import pytest

from rnnx import interop, nn
from tests.helpers import assert_close, library, normal

torch, onnxruntime = library("torch"), library("onnxruntime")


class Rows(nn.Module):
    def forward(self, x):
        return x.flatten(2)


def exported(model, x, path):
    interop.to_onnx(model, path, example=x)
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    "layer, shape",
    [
        (torch.nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2, padding_mode="reflect"), (2, 4, 9)),
        (torch.nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 0), bias=False), (2, 2, 7, 5)),
        (torch.nn.BatchNorm1d(3, momentum=None), (5, 3, 2)),
        (torch.nn.BatchNorm1d(3, affine=False), (5, 3)),
    ],
)
def test_from_torch_keeps_the_settings_and_the_averages(layer, shape):
    layer(torch.tensor(normal(*shape, seed=1)))
    ours, x = interop.from_torch(layer), normal(*shape)
    assert_close([ours(x), ours.eval()(x)], [layer(torch.tensor(x)), layer.eval()(torch.tensor(x))])


def test_batch_norm_is_written_with_its_averages(tmp_path):
    model, x = nn.Sequencer(nn.BatchNorm1d(3), nn.GRU(3, 4)), normal(5, 2, 3)
    model(3 * x + 1)
    assert_close(exported(model, x, tmp_path / "model"), model.eval()(x)[0])


def test_layers_that_work_within_a_step_are_written(tmp_path):
    image = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=1, groups=2)
    model, x = nn.Sequencer(image, Rows(), nn.BatchNorm1d(4), nn.Conv1d(4, 3, 2, dilation=2)), normal(3, 2, 2, 5, 4)
    model(x + 1)
    assert_close(exported(model, x, tmp_path / "model"), model.eval()(x)[0])


@pytest.mark.parametrize("member", [nn.BatchNorm1d(3, track_running_stats=False), nn.Conv1d(3, 3, 1)])
def test_what_would_mix_steps_is_refused_by_name(tmp_path, member):
    with pytest.raises(ValueError, match=f"{type(member).__name__} cannot be written as ONNX"):
        exported(nn.Sequencer(member), normal(5, 2, 3), tmp_path / "model")
