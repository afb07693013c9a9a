"""`rnnx export`."""

import re
from pathlib import Path

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._cli.char_model import read_model
from tests.cli.test_commands import SENTENCE, SMALL, cli  # noqa: F401 (a fixture)
from tests.helpers import assert_close, library
from tests.interop.c.common import run, stepped


@pytest.fixture
def trained(cli):  # noqa: F811
    """The command, the model, its vocabulary, and the ids of some text."""
    cli(f"train text {SMALL} --batches 40")
    architecture, contents = read_model("model.safetensors")
    model = architecture.build()
    model.load_state_dict(contents.weights)
    return cli, model, architecture.vocabulary, np.array([[architecture.vocabulary.index(c)] for c in SENTENCE * 2])


def test_as_c_and_in_int8(trained, tmp_path):
    command, model, vocabulary, ids = trained
    command("export model.safetensors --to c")
    scores = run(tmp_path, ids)
    assert_close(scores, stepped(model, ids), 1e-5)
    codes = re.search(r"MODEL_VOCABULARY \{(.*)\}", Path("model.h").read_text())[1]
    assert "".join(chr(int(code)) for code in codes.split(",")) == vocabulary

    assert "int8 changes its scores by 0." in command("export model.safetensors --to c --weights int8 --overwrite")
    exact, rounded = (
        nn.cross_entropy(rnnx.tensor(y.reshape(len(ids), -1)[:-1]), ids[1:, 0]).item()
        for y in (scores, run(tmp_path, ids))
    )
    assert exact != rounded < 1.01 * exact


def test_as_onnx(trained):
    command, model, _, ids = trained
    runtime = library("onnxruntime")
    command("export model.safetensors --to onnx --out other.onnx")
    starts = {f"state_{number}": np.zeros((1, 1, 24), "float32") for number in range(2)}
    assert_close(runtime.InferenceSession("other.onnx").run(["y"], {"x": ids, **starts}), model(ids)[:1], 1e-5)


def test_mistakes_write_nothing(trained, tmp_path):
    command = trained[0]
    rnnx.save("mine", nn.GRU(2, 3))
    Path("model.h").write_text("my own")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for line, words in {
        "model.safetensors --to c": "model.h exists",
        "model.safetensors --to onnx --out model.safetensors --overwrite": "would replace the model",
        "model.safetensors --to onnx --weights int8": "only for C",
        "model.safetensors --to c --out absent/a.c": "folder that can be written",
        "model.safetensors --to c --out .": "is a folder",
        "mine --to c": "rnnx.load",
        "text --to c": "not a whole rnnx model",
    }.items():
        assert words in command(f"export {line}", status=1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
