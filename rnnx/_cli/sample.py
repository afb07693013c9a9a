"""Write text with a model from `rnnx train`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterator

import numpy as np

import rnnx
from rnnx import nn
from rnnx._cli.arguments import SEED, number
from rnnx._cli.char_model import read_model
from rnnx._cli.text import normalise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--prime", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--length", type=number(int, 0), default=500, help="characters to write (default: 500)")
    parser.add_argument(
        "--temperature", type=number(float, 0), default=0.8, help="0 always takes the likeliest (default: 0.8)"
    )
    parser.add_argument("--seed", type=SEED, help="for a repeatable sample")


def generate(
    model: nn.Sequencer, path: str, ids: list[int], length: int, temperature: float, seed: int | None
) -> Iterator[int]:
    generator, step = np.random.default_rng(seed), rnnx.capture(model.step)
    logits, state = model(np.array(ids)[:, None])
    logits = logits[-1]
    for _ in range(length):
        scores = logits.numpy()[0].astype(np.float64)
        if not np.isfinite(scores).all():
            raise ValueError(f"{path} gives scores that are not finite. Train it again with a lower --lr.")
        # Adding Gumbel noise and taking the largest is a draw from the softmax, at any temperature.
        token = int(np.argmax(scores + temperature * generator.gumbel(size=len(scores))))
        yield token
        logits, state = step(np.array([token]), state)


def run(args: argparse.Namespace) -> int:
    architecture, contents = read_model(args.model)
    vocabulary, prime = architecture.vocabulary, normalise(args.prime)
    if unseen := sorted(set(prime) - set(vocabulary)):
        raise ValueError(
            f"--prime may hold only characters of the training text, which had no {', '.join(map(repr, unseen))}. "
            "Remove or replace them."
        )
    model = architecture.build().eval()
    model.load_state_dict(contents.weights)
    ids = [vocabulary.index(character) for character in prime] or [max(vocabulary.find("\n"), 0)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print(prime, end="")
    with rnnx.no_grad():
        for token in generate(model, args.model, ids, args.length, args.temperature, args.seed):
            print(vocabulary[token], end="", flush=True)
    print()
    return 0
