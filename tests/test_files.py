import errno
import json
import os

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rnnx
from rnnx import nn, optim
from tests.helpers import ROOT, assert_close, normal

X = normal(4, 2, 3)


def fresh(hidden=5):
    model = nn.Sequencer(nn.LSTM(3, hidden), nn.Linear(hidden, 2))
    return model, optim.Adam(model.parameters(), lr=0.1)


def update(model, optimizer):
    optimizer.zero_grad()
    (model(X)[0] ** 2).sum().backward()
    optimizer.step()


def weights(model):
    return list(model.state_dict().values())


@pytest.fixture
def saved(tmp_path):
    model, adam = fresh()
    update(model, adam)
    rnnx.save(tmp_path / "model.safetensors", model, adam, {"epoch": 3})
    return tmp_path / "model.safetensors"


def test_training_goes_on_from_a_file_on_any_backend(device, tmp_path):
    with rnnx.use("numpy"):
        first = fresh()
    update(*first)
    first[1].lr = 0.03
    rnnx.save(str(tmp_path / "m"), *first)
    second = fresh()
    assert rnnx.load(tmp_path / "m", *second) == {}
    update(*first)
    update(*second)
    assert_close(weights(second[0]), weights(first[0]), 1e-5)


def test_extra_holds_json_data_and_arrays(tmp_path):
    model, strided = nn.Tanh(), np.arange(12, dtype=">i2").reshape(3, 4).T[::2]
    plain = {"name": "é\n", "seed": 2**64 - 1, "arrays": [None, True, 0.1], "empty": {}}
    rnnx.save(
        tmp_path / "m",
        model,
        extra={**plain, "nested": [{"a": strided}, rnnx.ones(()), np.zeros((0, 2)), np.float32(2)]},
    )
    extra = rnnx.load(tmp_path / "m", model)
    nested = extra.pop("nested")
    assert extra == plain
    assert_close([nested[0]["a"], *nested[1:]], [strided, 1, np.zeros((0, 2)), 2], 0)


@pytest.mark.parametrize("value", [{1: 2}, {3}, np.array(["a"]), print])
def test_what_a_file_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match=r"extra\['bad'\]"):
        rnnx.save(tmp_path / "m", nn.Tanh(), extra={"bad": value})
    assert not list(tmp_path.iterdir())


def test_it_is_a_safetensors_file_with_pytorchs_names(saved):
    assert safetensors.numpy.load_file(saved)["0.weight_hh_l0"].shape == (20, 5)


def test_a_file_of_format_1_opens():
    model, adam = fresh()
    extra = rnnx.load(ROOT / "tests" / "data" / "format-1.safetensors", model, adam)
    assert (extra["note"], adam.lr, adam.state_dict()["state"][0]["step"]) == ("format 1", 0.05, 1)
    assert_close(model(extra["input"])[0], extra["output"], 1e-6)


def rewritten(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {name: value for name, value in (file.metadata() | changes).items() if value is not None}
    return safetensors.numpy.save(safetensors.numpy.load_file(path), metadata)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda path: b"", "truncated"),
        (lambda path: path.read_bytes()[:100], "truncated"),
        (lambda path: path.read_bytes()[:-1], "truncated"),
        (lambda path: path.read_bytes()[:-4] + b"\1\2\3\4", "checksum"),
        (lambda path: path.read_bytes().replace(b'epoch\\": 3', b'epoch\\": 4'), "checksum"),
        (lambda path: b"\x80\x04 a pickle, perhaps", "another kind"),
        (lambda path: (2**62).to_bytes(8, "little") + json.dumps({}).encode(), "another kind"),
        (lambda path: rewritten(path, rnnx_format=None), "load_state_dict"),
        (lambda path: rewritten(path, rnnx_format="2"), "format 2.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(saved, damage, message):
    saved.write_bytes(damage(saved))
    model, adam = fresh()
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        rnnx.load(saved, model, adam)
    assert_close(weights(model), before, 0)


def test_a_mismatch_changes_neither_the_model_nor_the_optimiser(saved):
    model, adam = fresh(hidden=6)
    with pytest.raises(ValueError, match=r"0.weight_hh_l0 has shape \(20, 5\), not \(24, 6\)"):
        rnnx.load(saved, model, adam)
    assert not adam.state_dict()["state"]
    model = fresh()[0]
    before = weights(model)
    for other, message in [
        (optim.AdamW(model.parameters()), "Adam, not of AdamW"),
        (optim.Adam(model[1].parameters()), "groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            rnnx.load(saved, model, other)
    assert_close(weights(model), before, 0)


def test_a_full_disk_leaves_the_last_file_whole(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        rnnx.save(saved, fresh()[0])
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        rnnx.save(tmp_path / "pipe", nn.Tanh(), extra={"epoch": 3})
        (tmp_path / "copy").write_bytes(reader.read())
    assert (tmp_path / "pipe").is_fifo() and rnnx.load(tmp_path / "copy", nn.Tanh()) == {"epoch": 3}


@pytest.mark.parametrize("value", [np.ma.array([1, 2], mask=[0, 1]), np.datetime64(1, "ns"), np.timedelta64(1, "ns")])
def test_a_value_that_would_lose_its_meaning_is_refused(value, tmp_path):
    with pytest.raises(TypeError, match=r"extra\['value'\]"):
        rnnx.save(tmp_path / "model", nn.Tanh(), extra={"value": value})


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    rnnx.save(tmp_path / "untied", model)
    model[1].weight = model[0].weight
    before = model[0].weight.tolist()
    with pytest.raises(ValueError, match=r"different values for 0\.weight and 1\.weight"):
        rnnx.load(tmp_path / "untied", model)
    assert model[0].weight.tolist() == before
