import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import rnnx
from rnnx import _files, nn
from rnnx._cli.char_model import Architecture, read_model
from rnnx._cli.main import main
from rnnx._cli.training import Training
from rnnx.backends import registry
from rnnx.backends.device import Listing
from tests.helpers import assert_close, environment, library, need, python, standard_path
from tests.targets import SOFTWARE_GPUS, found, reopened

SMALL = "--hidden 24 --layers 1 --embedding 8 --batch 6 --steps 12 --lr 0.02"
SENTENCE = "the quick brown fox jumps over the lazy dog.\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(SENTENCE * 60)

    def run(line, *more, status=0):
        code = main([*line.split(), *more])
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


def final_loss(output):
    return float(re.search(r"validation loss (\d+\.\d{4})$", output.splitlines()[-1])[1])


def weights(path):
    return [array for _, array in sorted(_files.read(path).weights.items())]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_it_learns_a_text_and_writes_it_on_another_backend(device, cli, cell):
    output = cli(f"train text {SMALL} --epochs 4 --cell {cell}")
    assert device.name in output and f"path: {standard_path()}" in output and final_loss(output) < 0.3
    Path("text").unlink()
    for backend in (device, "numpy"):
        with rnnx.use(backend):
            sample = cli("sample model.safetensors --temperature 0 --length 30", "--prime", SENTENCE[:9])
        assert sample == SENTENCE[:39] + "\n"


@pytest.mark.on(*SOFTWARE_GPUS)
def test_mesa_gives_numpys_loss(device, cli):
    command = f"train text {SMALL} --batches 30"
    output = cli(command)
    with rnnx.use("numpy"):
        assert device.name in output and final_loss(output) == pytest.approx(final_loss(cli(command)), abs=1e-3)


def test_a_seed_repeats_a_sample(cli):
    cli(f"train text {SMALL} --batches 3")
    first, again, other = (cli(f"sample model.safetensors --length 40 --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other and len(first) == 41


@pytest.mark.slow
def test_the_default_text_and_standard_input(tmp_path):
    for arguments, text in [([], None), (["-"], SENTENCE * 60)]:
        result = python(
            "-m", "rnnx", "train", *arguments, "--batches", 1, "--hidden", 4, "--batch", 30, cwd=tmp_path, input=text
        )
        assert math.isfinite(final_loss(result.stdout)) and "characters/s" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "model-2.safetensors"}


def test_a_resumed_run_equals_an_unbroken_one(device, cli):
    command = f"train text {SMALL} --dropout 0.2 --resume"
    whole = cli(f"{command} --out whole --batches 50")
    for batches in (7, 36, 36, 50):
        parts = cli(f"{command} --out parts --batches {batches}")
    assert final_loss(parts) == final_loss(whole)
    assert_close(weights("parts"), weights("whole"), 0)


@pytest.mark.slow
def test_a_run_killed_at_20_random_moments_ends_like_an_unbroken_one(cli):
    options = f"train text {SMALL} --dropout 0.2 --resume --out parts"
    command = [sys.executable, "-m", "rnnx", *options.split(), "--epochs", "9999", "--save-every", "0"]
    for delay in np.random.default_rng(0).uniform(0, 0.05, 20):
        with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            assert b"loss" in process.stderr.readline()
            saved = Path("parts").read_bytes()
            while Path("parts").read_bytes() == saved and process.poll() is None:  # so that every run gets on
                time.sleep(0.005)
            time.sleep(delay)
            process.kill()
    batches = _files.read("parts").extra["training"]["updates"] + 3
    cli(f"{options} --batches {batches}")
    cli(f"{options} --batches {batches} --out whole")
    assert batches > 10
    assert_close(weights("parts"), weights("whole"), 0)


def test_old_drafts_of_a_killed_run_are_removed(cli):
    old, young = Path(".model.0123abcd.tmp"), Path(".model.4567abcd.tmp")
    old.touch(), young.touch()
    os.utime(old, (0, 0))
    cli(f"train text {SMALL} --batches 1 --out model")
    assert young.exists() and not old.exists()


@pytest.mark.slow
def test_a_run_resumes_on_another_backend(cli, opencl):
    whole = cli(f"train text {SMALL} --dropout 0.2 --out whole --batches 20")
    cli(f"train text {SMALL} --dropout 0.2 --out parts --batches 9")
    with rnnx.use(opencl):
        assert final_loss(cli("train text --out parts --resume --batches 20")) == pytest.approx(
            final_loss(whole), abs=2e-4
        )


def test_the_loss_curves_are_drawn(cli):
    library("matplotlib")
    cli(f"train text {SMALL} --batches 3 --plot loss.svg")
    assert "validation" in Path("loss.svg").read_text()
    assert "must name a picture" in cli("train text --plot loss.txt", status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run(cli, number):
    arguments = f"train text {SMALL} --dropout 0.2 --out parts --epochs 9999".split()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "rnnx", *arguments], env=environment(), text=True, **pipes) as process:
        process.stderr.readline()
        process.send_signal(number)
        assert "--resume" in process.stderr.read() and process.wait() == 128 + number
    batches = _files.read("parts").extra["training"]["updates"] + 5
    cli(f"train text --out parts --resume --batches {batches}")
    cli(f"train text {SMALL} --dropout 0.2 --out whole --batches {batches}")
    assert_close(weights("parts"), weights("whole"), 0)


def test_a_nan_stops_the_run_and_the_last_good_model_stays(device, cli, monkeypatch):
    update = Training.update

    def poisoned(self, state):
        if self.position.updates == 40:
            self.model[0].weight.grad.copy_(np.nan)
        update(self, state)

    monkeypatch.setattr(Training, "update", poisoned)
    assert re.search(r"turned NaN.*last good model", cli(f"train text {SMALL}", status=1))
    assert 36 <= _files.read("model.safetensors").extra["training"]["updates"] <= 40
    assert all(np.isfinite(array).all() for array in weights("model.safetensors"))


@pytest.mark.parametrize(
    "line, message",
    [
        ("train missing.txt", "missing.txt does not exist"),
        ("train text --batch 500", "too short.*has 2,700.*--batch"),
        ("train text --out model", "exists.*--resume.*--overwrite"),
        ("train text --out nowhere/model", "nowhere/model: No such file"),
        ("train text --out .", "is a folder"),
        ("train text --out model --resume --hidden 9", "--hidden 24, not 9"),
        ("train text text --out model --resume", "another text"),
        ("sample model --prime Fox", "had no 'F'"),
        ("sample missing", "missing: No such file"),
        ("sample cut", "truncated"),
        ("sample other", "not a character model"),
    ],
)
def test_a_mistake_is_one_short_message(cli, line, message):
    cli(f"train text {SMALL} --batches 1 --out model")
    before = Path("model").read_bytes()
    Path("cut").write_bytes(before[:-10])
    rnnx.save("other", nn.Tanh())
    (error,) = cli(line, status=1).splitlines()
    assert re.search(message, error) and Path("model").read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "train text --out text --overwrite",
        "train text --out ./corpus/../text",
        "train text --out soft.svg --overwrite",
        "train soft.svg --out text --overwrite",
        "train text --out hard --overwrite",
        "train corpus --out corpus/a.svg --overwrite",
        "train corpus --plot corpus/a.svg",
        "train text --plot soft.svg",
        "train - --out text --overwrite",
        "train text --out both.png --plot both.png",
        "bench --json both.png --plot both.png",
    ],
)
def test_no_output_replaces_a_text_or_another_output(cli, monkeypatch, line):
    Path("corpus").mkdir()
    Path("corpus/a.svg").write_text(SENTENCE * 60)
    Path("soft.svg").symlink_to("text")
    os.link("text", "hard")
    with open("text") as text:
        monkeypatch.setattr(sys, "stdin", text)
        assert "would replace" in cli(line + f" {SMALL} --batches 1" * line.startswith("train"), status=1)
    assert Path("text").read_text() == Path("corpus/a.svg").read_text() == SENTENCE * 60


@pytest.mark.parametrize("chart", ["loss.svg", "loss.png"])
def test_models_and_the_chart_in_a_folder_of_texts_are_not_read_as_texts(cli, chart):
    library("matplotlib")
    Path("corpus").mkdir()
    Path("text").rename("corpus/text")
    cli(f"train corpus {SMALL} --out corpus/whole --batches 4")
    command = f"train corpus {SMALL} --out corpus/parts --plot corpus/{chart} --resume"
    cli(f"{command} --batches 2")
    assert "resuming" in cli(f"{command} --batches 4")
    assert_close(weights("corpus/parts"), weights("corpus/whole"), 0)


def with_claims(cli, part, claims):
    """Writes a model with a good checksum, whose description is changed."""
    cli(f"train text {SMALL} --batches 1 --out model")
    architecture, contents = read_model("model")
    model = architecture.build()
    contents.extra[part].update(claims)
    rnnx.save("model", model, rnnx.optim.Adam(model.parameters()), contents.extra)


@pytest.mark.parametrize("command", ["sample model", "train text --out model --resume"])
@pytest.mark.parametrize(
    "claims",
    [
        {"layers": 100_000},
        {"layers": 10**30},
        {"hidden": 10**6},
        {"embedding": 10**9},
        {"vocabulary": "ab" * 10**4},
        {"cell": "gru"},
        {"cell": []},
        {"layers": "2"},
        {"hidden": 24.0},
        {"vocabulary": [0] * 29},
    ],
)
def test_sizes_that_a_file_only_claims_are_refused_before_anything_is_built(cli, monkeypatch, command, claims):
    with_claims(cli, "char_model", claims)
    monkeypatch.delattr(Architecture, "build")
    assert re.search("model is (damaged|an rnnx file, but not)", cli(command, status=1))


@pytest.mark.parametrize(
    "claims, message",
    [
        ({"recipe": {"batch": 10**12}}, "too short"),
        ({"recipe": {"steps": "12"}}, "damaged state"),
        ({"updates": -1}, "damaged state"),
        ({"random": {}}, "damaged state"),
        ({"training_losses": [1, 2]}, "damaged state"),
        ({"state": "none"}, "damaged state"),
    ],
)
def test_a_state_of_training_that_makes_no_sense_is_refused(cli, claims, message):
    with_claims(cli, "training", claims)
    assert message in cli("train text --out model --resume --batches 2", status=1)


def test_an_unknown_backend_is_named_without_a_traceback(tmp_path):
    result = python("-m", "rnnx", "train", cwd=tmp_path, RNNX_BACKEND="vulkan")
    assert result.returncode == 1 and re.fullmatch(r"rnnx train: .*RNNX_BACKEND.*'vulkan'.*\n", result.stderr)


def test_devices_lists_them_all(cli):
    output = cli("devices")
    assert all(f"{device._spec}  {device.name}" in output for device in rnnx.devices())


def test_devices_gives_the_cure_for_a_driver_without_devices():
    need("opencl:rusticl", "opencl:rusticl" in found())
    assert "RUSTICL_ENABLE is unset. Set it" in python("-m", "rnnx", "devices", RUSTICL_ENABLE=None).stdout


@pytest.mark.slow
def test_the_check_passes_a_good_device_and_fails_a_wrong_one(cli, opencl, monkeypatch, capsys):
    monkeypatch.setattr(registry, "listings", lambda: [Listing("opencl:0", "a card", opencl, [])])
    assert "check: passed" in cli("devices --check")
    monkeypatch.setattr(opencl, "uniform", lambda key, ids, width, dtype: opencl.full((ids.size, width), 0.5, dtype))
    assert main(["devices", "--check"]) == 1 and "check: FAILED" in capsys.readouterr().out


@pytest.mark.on("cpu", "opencl:pocl")
def test_a_new_batch_size_or_length_builds_nothing(device, cli, monkeypatch):
    with rnnx.use(reopened(device)) as fresh:
        cli("train text --batches 2 --batch 30")
        monkeypatch.setattr(fresh, "build", None)
        for batch, steps in [(1, 300), (2, 1), (1, 1), (7, 13)]:
            cli(f"train text --batches 2 --batch {batch} --steps {steps}")


def test_the_precision_holds_for_one_run(cli, monkeypatch):
    seen, get = [], rnnx.get_float32_matmul_precision
    monkeypatch.setattr(nn, "cross_entropy", lambda *a, loss=nn.cross_entropy, **k: seen.append(get()) or loss(*a, **k))
    cli(f"train text {SMALL} --batches 2 --out m --precision medium")
    assert (set(seen), get()) == ({"medium"}, "highest")
    cli("train text --batches 3 --out m --resume")
    assert seen[-1] == "highest"
