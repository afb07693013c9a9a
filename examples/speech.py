"""A recogniser of connected digits: a convolution over a spectrogram, a bidirectional LSTM, and CTC.

    python examples/speech.py FOLDER

It reads WAV files that are named digit_speaker_take.wav, as in the Free Spoken Digit Dataset. Takes 0 to 4 are kept for
the score. Without a folder it makes up some whistles.
"""

import argparse
import itertools
import re
from pathlib import Path

import numpy as np
import soundfile
from rich.progress import track
from scipy import signal

import rnnx
from rnnx import data, nn, optim

RATE, WINDOW, HOP, STRIDE = 8000, 160, 80, 4
BLANK = 10
TEST_TAKES = 5

Recording = tuple[int, str, int, np.ndarray]  # the digit, the speaker, the take and the samples
Speakers = list[list[tuple[int, np.ndarray]]]  # each one's digits and their samples


def read_sound(path: Path) -> np.ndarray:
    """One channel at RATE."""
    with soundfile.SoundFile(path) as file:
        samples, rate = file.read(file.frames, always_2d=True).mean(1), file.samplerate
        # libsndfile only notes a file that ends early. One from a pipe claims about the largest size that there is.
        claimed = re.search(r"^(?:data|riff| +Riff size) : (\d+) \(should be", file.extra_info, re.MULTILINE)
    if claimed and int(claimed[1]) < 2**31 - 2**20:
        raise ValueError("it is shorter than its header says")
    if len(samples) * RATE < WINDOW * rate or not np.isfinite(samples).all():
        raise ValueError(f"it needs {1000 * WINDOW // RATE} ms of finite samples")
    return signal.resample_poly(samples, RATE, rate)


def read(folder: Path) -> list[Recording]:
    recordings = []
    for path in sorted(folder.rglob("[!.]*.[wW][aA][vV]")):
        if not (name := re.fullmatch(r"(\d)_(.+)_(\d+)", path.stem)):
            raise ValueError(f"{path} is not named digit_speaker_take.wav, as 7_ada_12.wav is")
        try:
            recordings.append((int(name[1]), name[2], int(name[3]), read_sound(path)))
        except (soundfile.SoundFileError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    if not recordings:
        raise ValueError(f"{folder} is not a folder with WAV files")
    return recordings


def invent(rng: np.random.Generator) -> list[Recording]:
    """Each digit has its own pitch."""
    recordings = []
    for digit, speaker, take in itertools.product(range(10), "ab", range(2 * TEST_TAKES)):
        times = np.arange(rng.integers(900, 1500)) / RATE
        whistle = np.sin(2 * np.pi * rng.normal(400 + 300 * digit, 20) * times) * np.hanning(len(times))
        recordings.append((digit, speaker, take, whistle + 0.01 * rng.standard_normal(len(times))))
    return recordings


def by_speaker(recordings: list[Recording], for_test: bool) -> Speakers:
    speakers: dict[str, list[tuple[int, np.ndarray]]] = {}
    for digit, speaker, take, samples in recordings:
        if (take < TEST_TAKES) == for_test:
            speakers.setdefault(speaker, []).append((digit, samples))
    return list(speakers.values())


def spectrogram(samples: np.ndarray) -> np.ndarray:
    """(frames, 81) of log magnitudes, standardised."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP]
    levels = np.log(np.abs(np.fft.rfft(frames * signal.get_window("hann", WINDOW))) + 1e-4)
    return (levels - levels.mean()) / (levels.std() + 1e-5)


def utterances(speakers: Speakers, count: int, rng: np.random.Generator) -> tuple[list[np.ndarray], list[list[int]]]:
    """Spectrograms and their digits. Each joins one to five recordings of one speaker."""
    spectrograms, digits = [], []
    for speaker in rng.integers(len(speakers), size=count):
        chosen = [speakers[speaker][n] for n in rng.integers(len(speakers[speaker]), size=rng.integers(1, 6))]
        spectrograms.append(spectrogram(np.concatenate([samples for _, samples in chosen])))
        digits.append([digit for digit, _ in chosen])
    return spectrograms, digits


class Recogniser(nn.Module):
    def __init__(self) -> None:
        self.convolution = nn.Conv1d(WINDOW // 2 + 1, 96, 11, stride=STRIDE, padding=5)
        both_ways = nn.BiSequencer(nn.LSTM(96, 96), merge="sum")
        self.rest = nn.Sequencer(nn.BatchNorm1d(96), nn.ReLU(), both_ways, nn.Linear(96, 11), nn.LogSoftmax())

    def forward(self, spectrograms: list[np.ndarray]) -> tuple[rnnx.Tensor, np.ndarray]:
        """Log-probabilities (steps, batch, 11), and each row's number of steps."""
        x, mask = data.pad(spectrograms)
        lengths = (mask.sum(0) - 1) // STRIDE + 1
        features = self.convolution(rnnx.tensor(x).permute(1, 2, 0)).permute(2, 0, 1)
        return self.rest(features, lengths=lengths)[0], lengths


def transcribe(model: Recogniser, spectrograms: list[np.ndarray]) -> list[list[int]]:
    """The likeliest class at each step, with repeats merged and then blanks dropped."""
    with rnnx.no_grad():
        log_probs, lengths = model(spectrograms)
    rows = zip(log_probs.argmax(-1).numpy().T, lengths, strict=True)
    return [[digit for digit, _ in itertools.groupby(row[:length]) if digit != BLANK] for row, length in rows]


def edit_distance(heard: list[int], said: list[int]) -> int:
    costs = list(range(len(said) + 1))
    for guess in heard:
        before, costs = costs, [costs[0] + 1]
        for index, digit in enumerate(said):
            costs.append(min(before[index] + (guess != digit), before[index + 1] + 1, costs[-1] + 1))
    return costs[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--utterances", type=int, default=500, help="how many are scored")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    if min(args.updates, args.utterances) < 1:
        parser.error("--updates and --utterances must be at least 1")
    try:
        recordings = read(args.folder) if args.folder else invent(rng)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    train, test = by_speaker(recordings, for_test=False), by_speaker(recordings, for_test=True)
    if not (train and test):
        parser.error(f"it needs takes below {TEST_TAKES} to score, and later ones to learn from")

    rnnx.manual_seed(0)
    model, losses = Recogniser(), []
    adam = optim.Adam(model.parameters(), lr=3e-3)
    schedule = optim.lr_scheduler.LambdaLR(adam, lambda update: 1 - update / args.updates)
    for _ in track(range(args.updates), "training"):
        spectrograms, digits = utterances(train, 16, rng)
        log_probs, lengths = model(spectrograms)
        targets, mask = data.pad(digits, batch_first=True)
        loss = nn.ctc_loss(log_probs, targets, lengths, mask.sum(1), blank=BLANK, zero_infinity=True)
        adam.zero_grad()
        loss.backward()
        optim.clip_grad_norm_(model.parameters(), 5)
        adam.step()
        schedule.step()
        losses.append(loss.detach())
    print(f"training loss {rnnx.stack(losses[-20:]).mean():.4f}")

    spectrograms, digits = utterances(test, args.utterances, np.random.default_rng(1))
    errors = sum(map(edit_distance, transcribe(model.eval(), spectrograms), digits))
    print(f"digit error rate {errors / sum(map(len, digits)):.1%}")


if __name__ == "__main__":
    main()
