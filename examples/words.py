"""A language model of words, with tied weights, locked dropout and truncated backpropagation.

    python examples/words.py [TEXT]

The first 90% of the text trains and the rest is scored. Without a path it reads a part of Python's own manual.
"""

import argparse
import collections
import itertools
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from rich.progress import track

import rnnx
from rnnx import data, nn, optim


def bigram_perplexity(train: np.ndarray, windows: data.Streams, size: int, discount: float = 0.75) -> float:
    """With interpolated Kneser-Ney smoothing, on the same positions as the model."""
    pairs = collections.Counter(itertools.pairwise(train.tolist()))
    counts = np.bincount(train[:-1], minlength=size)
    followers, leaders = (np.bincount(column, minlength=size) for column in np.array(list(pairs)).T)
    before, word = (np.concatenate(part).ravel() for part in zip(*windows, strict=True))
    seen = np.array([pairs[pair] for pair in zip(before.tolist(), word.tolist(), strict=True)])
    novel = (leaders[word] + 0.1) / (len(pairs) + 0.1 * size)
    chance = (np.maximum(seen - discount, 0) + discount * followers[before] * novel) / np.maximum(counts[before], 1)
    return float(np.exp(-np.log(np.where(counts[before], chance, novel)).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, metavar="TEXT")
    parser.add_argument("--epochs", type=int, help="(default: 4, or 25 for the short built-in text)")
    args = parser.parse_args()
    try:
        text = args.path.read_text("utf-8-sig") if args.path else topics["specialnames"][:30_000]
    except (OSError, ValueError) as error:
        parser.error(f"the text must be a file in UTF-8: {error}")
    words = re.findall(r"\w+|[^\w\s]|\n", unicodedata.normalize("NFC", text).lower())
    if len(words) < 1000:
        parser.error(f"the text needs at least 1,000 words; it has {len(words)}")
    cut = len(words) * 9 // 10
    vocabulary = data.Vocabulary(words[:cut], min_count=2, padding=None)
    ids, size = vocabulary.encode(words), len(vocabulary)
    train, test = data.Streams(ids[:cut], 20, 35), data.Streams(ids[cut:], 10, 35)

    rnnx.manual_seed(0)
    embedding, output = nn.Embedding(size, 128), nn.Linear(128, size)
    embedding.weight = output.weight
    model = nn.Sequencer(embedding, nn.LockedDropout(0.2), nn.LSTMCell(128, 128), nn.LockedDropout(0.2), output)
    model.remember()
    adam, updates = optim.Adam(model.parameters(), 1e-2), (args.epochs or (4 if args.path else 25)) * len(train)
    scheduler = optim.lr_scheduler.LambdaLR(adam, lambda update: 1 - update / updates)
    for update in track(range(updates), "training"):
        if update % len(train) == 0:
            model.forget()
        inputs, targets = train[update % len(train)]
        adam.zero_grad()
        nn.cross_entropy(model(inputs)[0], targets).backward()
        optim.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        scheduler.step()

    model.forget().eval()
    with rnnx.no_grad():
        losses = rnnx.cat([nn.cross_entropy(model(x)[0], targets, reduction="none") for x, targets in test])
    print(f"perplexity {losses.mean().exp():.1f}, smoothed bigram {bigram_perplexity(ids[:cut], test, size):.1f}")


if __name__ == "__main__":
    main()
