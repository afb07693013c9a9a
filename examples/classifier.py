"""A classifier of sequences of unequal length: a bidirectional LSTM, read at its final states.

    python examples/classifier.py TRAIN.ts TEST.ts

It reads the .ts files of the UEA and UCR archives, with the aeon package. Without paths it makes up some waves.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from rich.progress import track

import rnnx
from rnnx import data, nn, optim

Examples = tuple[list[np.ndarray], np.ndarray]  # (steps, features) for each sequence, and the labels


def read(path: str) -> Examples:
    from aeon.datasets import load_from_ts_file

    with tempfile.TemporaryDirectory() as folder:  # aeon's reader would take a blank line for a sequence
        tidy = Path(folder, "tidy.ts")
        tidy.write_text("\n".join(filter(str.strip, Path(path).read_text("utf-8-sig").splitlines())), "utf-8")
        sequences, labels = load_from_ts_file(str(tidy))
    if not len(sequences):
        raise ValueError(f"{path} holds no sequence")
    return [sequence.T for sequence in sequences], labels


def invent(count: int, rng: np.random.Generator) -> Examples:
    labels = rng.integers(1, 4, count)
    angles = [0.4 * label * np.arange(rng.integers(8, 20))[:, None] + rng.uniform(0, 6) + [0, 1.5] for label in labels]
    return [np.sin(angle) + 0.1 * rng.standard_normal(angle.shape) for angle in angles], labels


class Classifier(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        self.lstm = nn.LSTM(features, 64, bidirectional=True)
        self.output = nn.Sequential(nn.Dropout(0.3), nn.Linear(128, classes))

    def forward(self, sequences: list[np.ndarray]) -> rnnx.Tensor:
        x, mask = data.pad(sequences)
        _, (h, _) = self.lstm(x, mask=mask & np.isfinite(x).all(-1))
        return self.output(rnnx.cat([h[0], h[1]], -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", metavar="TS", help="the sequences to learn from, then those to score")
    parser.add_argument("--epochs", type=int, default=40)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    if len(args.paths) not in (0, 2):
        parser.error("give two files, or none")
    try:
        (train, labels), (test, answers) = map(read, args.paths) if args.paths else (invent(200, rng), invent(100, rng))
    except (OSError, ValueError, ImportError) as error:
        parser.error(f"the files could not be read: {error}")
    mean, spread = np.nanmean(np.concatenate(train), 0), np.nanstd(np.concatenate(train), 0) + 1e-8
    train, test = ([(sequence - mean) / spread for sequence in part] for part in (train, test))
    classes, targets = np.unique(labels, return_inverse=True)

    rnnx.manual_seed(0)
    model = Classifier(len(mean), len(classes))
    adam = optim.Adam(model.parameters())
    for epoch in track(range(args.epochs), "training"):
        adam.lr = 5e-3 * (1 - epoch / args.epochs)
        for numbers in np.array_split(rng.permutation(len(train)), max(1, len(train) // 16)):
            adam.zero_grad()
            nn.cross_entropy(model([train[n] for n in numbers]), targets[numbers], label_smoothing=0.1).backward()
            adam.step()

    with rnnx.no_grad():
        guesses = classes[model.eval()(test).argmax(-1).numpy()]
    known, asked = (np.array([np.nanmean(sequence, 0) for sequence in part]) for part in (train, test))
    nearest = labels[np.linalg.norm(asked[:, None] - known, axis=-1).argmin(1)]
    print(f"accuracy {np.mean(guesses == answers):.4f}, nearest mean {np.mean(nearest == answers):.4f}")


if __name__ == "__main__":
    main()
