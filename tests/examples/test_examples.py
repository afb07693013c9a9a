"""Each example on its own small data, where it has to beat its baseline."""

import itertools
import re
import runpy
import shutil
import sys

import numpy as np
import pytest

import rnnx
from examples import dates
from examples.cells import __main__ as cells
from tests.helpers import ROOT, library, need, on_one_torch_thread

library("pandas"), library("conllu")


@pytest.fixture
def scores(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return [float(number) for number in re.findall(r"\d+\.\d+", capsys.readouterr().out.splitlines()[-1])]

    return run


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name, option, count", [("tagger", "--epochs", 4), ("classifier", "--epochs", 15)])
def test_accuracy_is_above_the_baseline(scores, name, option, count):
    ours, baseline = scores(name, option, count)
    assert ours > max(0.9, baseline)


@pytest.mark.slow
def test_ppo_learns_to_remember_the_cue(scores):
    with on_one_torch_thread():
        trained, untrained = scores("ppo", "--iterations", 4, "--corridor", 3)
    assert trained > 0.8 > untrained


@pytest.mark.slow
def test_the_decoder_learns_to_reverse_and_to_stop(scores):
    with on_one_torch_thread():
        trained, untrained = scores("decoder", "--updates", 150)
    assert trained > 0.5 > untrained


def test_each_stream_of_the_server_gets_what_it_would_get_alone(scores, recwarn):
    error, largest = scores("serve", "--streams", 30, "--capacity", 8)
    assert error < 1e-5 * largest and not recwarn.list


@pytest.mark.slow
def test_a_converted_model_learns_as_it_did_before(scores):
    with on_one_torch_thread():
        converted, plain, untrained = scores("convert", "--updates", 40, "--steps", 12)
    assert converted == pytest.approx(plain, rel=1e-2) and converted < 0.9 * untrained


@pytest.mark.exhaustive
def test_the_kalman_filter_tracks_better_once_it_has_learnt_its_noise(scores):
    trained, untrained = scores("kalman", "--updates", 80)
    assert trained < 0.8 * untrained


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [cells.CELLS, pytest.param(cells.KINDS, marks=pytest.mark.exhaustive)])
def test_each_of_the_cells_learns_fused(capsys, kinds):
    cells.main(updates=120, steps=4, kinds=kinds)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [path for _, path, _ in rows] == ["fused"] * len(kinds)
    assert all(float(error) < 0.2 for _, _, error in rows), rows


def test_the_forecaster_beats_the_last_value_and_draws(scores, tmp_path):
    ours, baseline = scores("forecaster", "--updates", 80)
    assert ours < baseline and (tmp_path / "forecast.png").exists()


def test_the_forecaster_takes_a_skipped_day_as_missing_and_does_not_forecast_a_counter(scores, tmp_path):
    days = np.delete(np.arange(150), [30, 40, 50, 60, 70])
    rows = "".join(f"{n};{np.datetime64('2020-01-01') + day};{day % 7},5\n" for n, day in enumerate(days))
    (tmp_path / "a.csv").write_text(f"No;Date;T°\n{rows}", "cp1252")
    _, baseline = scores("forecaster", "a.csv", "--encoding", "cp1252", "--updates", 1)
    assert baseline == pytest.approx(np.sqrt(np.mean(np.diff(np.arange(119, 150) % 7) ** 2)), abs=1e-3)


@pytest.mark.exhaustive
def test_the_recogniser_learns_its_whistles(scores):
    library("soundfile")
    (errors,) = scores("speech", "--updates", 60, "--utterances", 30)
    assert errors < 10


@pytest.mark.slow
def test_the_word_model_beats_a_bigram(scores):
    ours, bigram = scores("words")
    assert 10 < ours < bigram < 100


def test_the_translator_learns_pairs_from_a_file(scores, tmp_path):
    words = ["".join(np.random.default_rng(n).choice(list("abc"), 1 + n % 2)) for n in range(200)]
    (tmp_path / "pairs").write_text("".join(f"{word}\t{word[::-1].upper()}\t\n" for word in words))
    ours, baseline = scores("dates", "pairs", "--updates", 60)
    assert ours == 1 > baseline


def test_a_wide_enough_beam_finds_the_likeliest_target():
    model, sources, end = dates.Translator(4, 6), [np.array([1, 2, 3]), np.array([2])], 1
    with rnnx.no_grad():
        for parameter in model.parameters():
            parameter *= 4
        model.decoder[2].bias[end].add_(-3)  # or the empty target would win
    targets = np.array([(end, *rest) for rest in itertools.product(range(4), repeat=3)]).T
    ended = np.vstack([np.zeros(64, bool), np.cumsum(targets[1:-1] == end, 0) > 0])
    best = []
    for source in sources:
        logits = model.decoder(targets[:-1], context=model.encode([source] * 64))[0].log_softmax(-1).numpy()
        gains = np.take_along_axis(logits, targets[1:, :, None], 2)[..., 0]
        best.append(
            targets[:, np.where(ended, np.where(targets[1:] == end, 0, -np.inf), gains).sum(0).argmax()].tolist()
        )
    assert model.search(sources, end, 3, beams=16).tolist() == best != model.search(sources, end, 3, beams=1).tolist()


def test_the_tagger_and_the_classifier_read_their_fields_formats(scores, tmp_path):
    library("aeon")
    rest = "\t_" * 6
    (tmp_path / "a.conllu").write_text(
        f"# text\n1-2\tdon't\t_\t_{rest}\n1\tdo\t_\tAUX{rest}\n2\tn't\t_\tPART{rest}\n\n"
    )
    assert scores("tagger", "a.conllu", "a.conllu") == [1, 1]
    header = "problemName a|timeStamps false|missing false|univariate false|dimensions 2|equalLength false"
    rows = "@classLabel true x y\n@data\n1,2,3:0,0,1:x\n5,1:7,9:y\n \n\n"
    (tmp_path / "a.ts").write_text("".join(f"@{line}\n" for line in header.split("|")) + rows)
    assert scores("classifier", "a.ts", "a.ts") == [1, 1]


@pytest.mark.slow
def test_the_exported_amplifier_plays_a_wav_file(scores):
    need("cc", shutil.which("cc"))
    ours, baseline = scores("amplifier", "--updates", 60)
    assert ours < baseline / 2
