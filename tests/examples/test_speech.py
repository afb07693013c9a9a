"""The recogniser's WAV files, and its score."""

import re
import sys

import numpy as np
import pytest

from tests.helpers import assert_close, library

soundfile = library("soundfile")
from examples import speech  # noqa: E402


def chord(rate):
    times = np.arange(rate // 5) / rate
    return (np.sin(2 * np.pi * 440 * times) + np.sin(2 * np.pi * 1900 * times)) * np.sin(5 * np.pi * times) / 4


@pytest.mark.parametrize(
    "rate, gains, subtype",
    [(8000, [1], "PCM_16"), (44100, [0, 2], "PCM_24"), (16000, [1, 1], "FLOAT"), (6000, [1], "PCM_32")],
)
def test_any_rate_width_and_channels_give_the_same_sound(tmp_path, rate, gains, subtype):
    (tmp_path / "inner").mkdir()
    soundfile.write(tmp_path / "inner" / "7_mary_ann_12.WAV", chord(rate)[:, None] * gains, rate, subtype)
    (tmp_path / "._7_a_1.wav").write_text("what macOS leaves in archives")
    ((*name, samples),) = speech.read(tmp_path)
    assert name == [7, "mary_ann", 12]
    assert_close(samples, chord(8000), 5e-3)


def test_a_telephones_codec_which_cannot_seek_is_read(tmp_path):
    soundfile.write(tmp_path / "1_a_0.wav", chord(8000), 8000, "GSM610")
    assert np.corrcoef(speech.read_sound(tmp_path / "1_a_0.wav")[:1600], chord(8000))[0, 1] > 0.9


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64"])
@pytest.mark.parametrize("kept", [0, 30, 44, 2000])
def test_a_file_that_was_cut_short_is_named(tmp_path, kept, kind):
    path = tmp_path / "1_a_0.wav"
    soundfile.write(path, chord(8000), 8000, format=kind)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"1_a_0\.wav is damaged"):
        speech.read(tmp_path)


def test_a_file_from_a_pipe_has_no_size_and_is_whole(tmp_path):
    path = tmp_path / "1_a_0.wav"
    soundfile.write(path, chord(8000), 8000)
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + b"\xff" * 4 + whole[8:40] + b"\xff" * 4 + whole[44:])
    assert_close(speech.read_sound(path), chord(8000), 5e-3)


def test_a_few_updates_lower_the_loss_and_end_with_the_score(monkeypatch, capsys):
    losses = []
    for updates in ("1", "6"):
        monkeypatch.setattr(sys, "argv", ["speech", "--updates", updates, "--utterances", "3"])
        speech.main()
        losses += re.findall(r"training loss (.+)\ndigit error rate \d+\.\d%\n\Z", capsys.readouterr().out)
    assert float(losses[1]) < 0.7 * float(losses[0])


def test_a_folder_that_holds_something_else_is_named(tmp_path):
    with pytest.raises(ValueError, match="not a folder with WAV files"):
        speech.read(tmp_path)
    soundfile.write(tmp_path / "seven.wav", chord(8000), 8000)
    with pytest.raises(ValueError, match=r"seven\.wav is not named"):
        speech.read(tmp_path)


@pytest.mark.parametrize("heard, errors", [([1, 2, 3], 0), ([], 3), ([1, 3], 1), ([1, 5, 3, 3], 2), ([2, 3, 4], 2)])
def test_a_wrong_a_missing_and_an_extra_digit_each_count_once(heard, errors):
    assert speech.edit_distance(heard, [1, 2, 3]) == errors
