"""Train a character model on a text."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rnnx
from rnnx._cli.arguments import COUNT, SEED, number
from rnnx._cli.char_model import CELLS, Architecture, read_model
from rnnx._cli.progress import Report, progress
from rnnx._cli.text import Text, read_text
from rnnx._cli.training import Recipe, Training

_DEFAULT_EPOCHS = 5
_SECONDS_BETWEEN_LOOKS = 0.5  # reading the loss waits for the device, so it is not read at every update
_MOST_POINTS = 2000  # of the training curve that a file keeps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="*", metavar="TEXT", help="files, gzipped or not; folders; or - (default: Python's own manual)")
    add("--encoding", help="of the text (default: UTF-8, or what a byte-order mark says)")
    add("--out", type=Path, metavar="FILE", help="the model (default: model.safetensors, or the next free number)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on from --out, or start afresh if it does not exist yet")
    existing("--overwrite", action="store_true", help="replace an existing --out")
    add("--save-every", type=number(float, 0), default=300, metavar="SECONDS", help="and each epoch (default: 300)")
    add("--seed", type=SEED, default=0, help="for the initial weights and dropout (default: 0)")

    add = parser.add_argument_group(
        "when to stop", f"At the first that is reached; with none, {_DEFAULT_EPOCHS} epochs."
    ).add_argument
    add("--epochs", type=COUNT, metavar="N", help="passes over the text, in all")
    add("--batches", type=COUNT, metavar="N", help="updates, in all")
    add("--seconds", type=number(float, 0), metavar="S", help="of training, in this run")

    add = parser.add_argument_group(
        "the model and the recipe", "With --resume, the defaults are the file's."
    ).add_argument
    add("--cell", choices=CELLS, type=str.lower, help=f"(default: {Architecture.cell})")
    add("--hidden", type=COUNT, metavar="N", help=f"units in a layer (default: {Architecture.hidden})")
    add("--layers", type=COUNT, metavar="N", help=f"(default: {Architecture.layers})")
    add(
        "--embedding", type=COUNT, metavar="N", help=f"size of a character's vector (default: {Architecture.embedding})"
    )
    add("--dropout", type=number(float, 0, 1), metavar="P", help="after each layer (default: 0)")
    add("--batch", type=COUNT, metavar="N", help=f"streams of text, side by side (default: {Recipe.batch})")
    add("--steps", type=COUNT, metavar="N", help=f"characters of a stream in one update (default: {Recipe.steps})")
    add("--lr", type=number(float, 0), metavar="RATE", help=f"Adam's learning rate (default: {Recipe.lr})")


def _destination(args: argparse.Namespace) -> Path:
    """A place that can be written, and where no earlier model is lost."""
    path: Path = args.out or Path("model.safetensors")
    if path.is_dir():
        raise ValueError(f"--out must name a file, but {path} is a folder. Try {path / 'model.safetensors'}.")
    if path.exists() and not (args.resume or args.overwrite):
        if args.out:
            raise ValueError(
                f"{path} exists. Pass --resume to go on from it, --overwrite to replace it, or another --out."
            )
        path = next(p for n in itertools.count(2) if not (p := Path(f"model-{n}.safetensors")).exists())
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise ValueError(f"--out must be in a folder that can be written; {path}: {error.strerror}.") from None
    return path


def _given(args: argparse.Namespace, kind: type[Any]) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(kind))
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _resumed(args: argparse.Namespace, text: Text, path: Path) -> Training:
    architecture, contents = read_model(path)
    run = contents.extra.get("training")
    if run is None or contents.optimizer is None:
        raise ValueError(f"{path} holds a model but no state of training, so it cannot be resumed.")
    if run["text"] != text.fingerprint():
        raise ValueError(f"{path} was trained on another text. To resume, give the same; otherwise use another --out.")
    saved = {**vars(architecture), **run["recipe"]}
    for name, value in (_given(args, Architecture) | _given(args, Recipe)).items():
        if name != "lr" and value != saved[name]:
            raise ValueError(f"{path} was trained with --{name} {saved[name]}, not {value}. Leave that option out.")
    training = Training(text, architecture, Recipe(**run["recipe"] | _given(args, Recipe)))
    training.restore(contents.weights, contents.optimizer, contents.extra)
    print(f"resuming {path} after {training.position.updates:,} updates")
    return training


@contextlib.contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted in a list, so that training can stop between updates. A second one ends it."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number_, handler in before.items():
            signal.signal(number_, handler)


class _Run:
    """The loop. Weights are saved only once a finite loss has been computed from them."""

    def __init__(self, args: argparse.Namespace, training: Training, path: Path, report: Report) -> None:
        self.args, self.training, self.path, self.report = args, training, path, report
        self.epoch_updates, self.first_update = len(training.streams), training.position.updates
        epochs = args.epochs or (_DEFAULT_EPOCHS if args.batches is None and args.seconds is None else math.inf)
        self.last_update = min(epochs * self.epoch_updates, args.batches or math.inf)
        self.started = self.looked = self.saved = time.monotonic()
        self.good: tuple[Any, Any, dict[str, Any]] | None = None  # the last good weights, kept in memory
        self.next_copy = self.started
        self.losses: list[rnnx.Tensor] = []  # since the last look
        self.characters = 0

    def done(self) -> float:
        if self.training.position.updates >= self.last_update or self.args.seconds == 0:
            return 1.0
        by_updates = (self.training.position.updates - self.first_update) / (self.last_update - self.first_update)
        return float(min(1.0, max(by_updates, (time.monotonic() - self.started) / (self.args.seconds or math.inf))))

    def save(self, extra: dict[str, Any]) -> None:
        rnnx.save(self.path, self.training.model, self.training.optimizer, extra)
        self.saved = time.monotonic()

    def accept(self, loss: float, extra: dict[str, Any], save: bool) -> None:
        """Given a loss of the present weights: stops if it is not finite, and otherwise notes them as good."""
        training, now = self.training, time.monotonic()
        if not math.isfinite(loss):
            failed, kept = training.position.updates, "Nothing was saved."
            if self.good is not None:
                training.restore(*self.good)
                self.save(self.good[2])
                kept = f"{self.path} holds the last good model, after {training.position.updates:,} updates."
            raise ValueError(f"The loss turned NaN or infinite within {failed:,} updates. {kept} Try a lower --lr.")
        if save or now >= self.next_copy:
            self.good = training.model.state_dict(), training.optimizer.state_dict(), extra
            self.next_copy = now + 200 * (time.monotonic() - now)  # half a percent of the time
        if save:
            self.save(extra)

    def look(self, extra: dict[str, Any], save: bool) -> None:
        position, loss = self.training.position, rnnx.stack(self.losses).mean().item()
        self.accept(loss, extra, save)
        position.training_losses.append((position.updates, loss))
        if len(position.training_losses) > _MOST_POINTS:
            del position.training_losses[1::2]
        now = time.monotonic()
        epoch, speed = position.updates // self.epoch_updates + 1, self.characters / max(now - self.looked, 1e-6)
        self.report(self.done(), f"epoch {epoch}  loss {loss:.3f}  {speed:,.0f} characters/s")
        self.losses, self.characters, self.looked = [], 0, now

    def validate(self) -> None:
        training, updates = self.training, self.training.position.updates
        loss, losses = training.validate(), training.position.validation_losses
        losses[:] = [*(point for point in losses if point[0] != updates), (updates, loss)]
        self.accept(loss, training.extra(), save=True)
        print(f"epoch {updates / self.epoch_updates:.2f}  updates {updates}  validation loss {loss:.4f}", flush=True)

    def train(self, signals: list[int]) -> int:
        training = self.training
        while self.done() < 1:
            now, stopping = time.monotonic(), bool(signals)
            save = stopping or now - self.saved >= self.args.save_every
            look = save or self.good is None or now - self.looked >= _SECONDS_BETWEEN_LOOKS
            extra = training.extra() if look else {}  # before dropout moves the random state on
            loss, state, characters = training.loss()
            self.losses.append(loss.detach())
            self.characters += characters
            if look:
                self.look(extra, save)
            if stopping:
                updates = training.position.updates
                print(f"Stopped after {updates:,} updates. Go on with --resume --out {self.path}", file=sys.stderr)
                return 128 + signals[0]
            training.update(loss, state)
            if training.window == 0:
                self.validate()
        if training.window or training.position.updates == self.first_update:
            self.validate()
        return 0


def run(args: argparse.Namespace) -> int:
    path, device = _destination(args), rnnx.device()
    text = read_text(args.text, args.encoding)
    rnnx.manual_seed(args.seed)
    if args.resume and path.exists():
        training = _resumed(args, text, path)
    else:
        training = Training(
            text, Architecture(text.vocabulary, **_given(args, Architecture)), Recipe(**_given(args, Recipe))
        )

    with _held_signals() as signals:
        model, shape = training.model, training.architecture
        (record,) = rnnx.explain(model, training.streams.window(0)[0][:1])
        print(f"device: {device}")
        print(f"text: {len(text.ids):,} characters, {len(text.vocabulary)} different")
        size = sum(math.prod(parameter.shape) for parameter in model.parameters())
        print(f"model: {shape.cell.upper()} {shape.layers} x {shape.hidden}, {size:,} parameters, saved to {path}")
        print(f"path: {record.path} ({record.reason})", flush=True)
        with progress() as report:
            return _Run(args, training, path, report).train(signals)
