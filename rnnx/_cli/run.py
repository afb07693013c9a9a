"""The loop of `rnnx train`: when to report, save, validate and stop."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rnnx
from rnnx._cli import plot
from rnnx._cli.progress import Report
from rnnx._cli.training import Training

DEFAULT_EPOCHS = 5
_SECONDS_BETWEEN_REPORTS = 0.5  # reading the loss waits for the device, so it is not read at every update
_MAX_POINTS = 2000  # of the training curve that a file keeps


@contextlib.contextmanager
def held_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted in a list, so that training can stop between updates. A later one ends it."""
    received: list[int] = []
    first = math.inf

    def note(number: int, frame: object) -> None:
        nonlocal first
        first = min(first, time.monotonic())
        received.append(number)
        if time.monotonic() - first > 0.5:  # a launcher may pass on a signal that this process got itself
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Run:
    """Weights are saved only once a finite loss has been computed from them. Only rank 0's clock counts."""

    def __init__(self, args: argparse.Namespace, training: Training, path: Path, report: Report) -> None:
        self.args, self.training, self.path, self.report = args, training, path, report
        self.world, self.is_root = training.world, training.world.rank == 0
        self.epoch_updates, self.first_update = len(training.streams), training.position.updates
        epochs = args.epochs or (DEFAULT_EPOCHS if args.batches is None and args.seconds is None else math.inf)
        self.last_update = min(epochs * self.epoch_updates, args.batches or math.inf)
        self.started = self.reported = self.saved = time.monotonic()
        self.good: tuple[Any, Any, dict[str, Any]] | None = None  # the last good weights, kept in memory
        self.next_copy = self.started
        self.losses: list[rnnx.Tensor] = []  # since the last report
        self.characters = 0

    def done(self) -> float:
        if self.training.position.updates >= self.last_update or self.args.seconds == 0:
            return 1.0
        by_updates = (self.training.position.updates - self.first_update) / (self.last_update - self.first_update)
        return float(min(1.0, max(by_updates, (time.monotonic() - self.started) / (self.args.seconds or math.inf))))

    def save(self, extra: dict[str, Any]) -> None:
        position = self.training.position
        if self.is_root:
            rnnx.save(self.path, self.training.model, self.training.optimizer, extra)
            if self.args.plot:
                plot.losses(self.args.plot, position.training_losses, position.validation_losses)
        self.saved = time.monotonic()

    def accept(self, loss: float, extra: dict[str, Any], save: bool) -> None:
        """Given a loss of the present weights: stops if it is not finite, and otherwise notes them as good."""
        training, now = self.training, time.monotonic()
        if not self.is_root:  # rank 0 stops the job, once it has saved
            return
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

    def report_loss(self, extra: dict[str, Any], save: bool) -> None:
        own = rnnx.stack(self.losses).mean().item() * self.characters, self.characters
        total, characters = map(sum, zip(*self.world._exchange("report the loss", own), strict=True))
        position, loss = self.training.position, total / characters
        self.accept(loss, extra, save)
        position.training_losses.append((position.updates, loss))
        if len(position.training_losses) > _MAX_POINTS:
            del position.training_losses[1::2]
        now = time.monotonic()
        epoch, speed = position.updates // self.epoch_updates + 1, characters / max(now - self.reported, 1e-6)
        self.report(self.done(), f"epoch {epoch}  loss {loss:.3f}  {speed:,.0f} characters/s")
        self.losses, self.characters, self.reported = [], 0, now

    def validate(self) -> None:
        training, updates = self.training, self.training.position.updates
        loss, losses = training.validate(), training.position.validation_losses
        losses[:] = [*(point for point in losses if point[0] != updates), (updates, loss)]
        self.accept(loss, training.extra(), save=True)
        if self.is_root:
            print(
                f"epoch {updates / self.epoch_updates:.2f}  updates {updates}  validation loss {loss:.4f}", flush=True
            )

    def decide(self, signals: list[int]) -> tuple[bool, bool, bool, int]:
        """Whether to finish, to save and to report the loss, and the signal that any rank has had, or 0."""
        now = time.monotonic()
        save = now - self.saved >= self.args.save_every
        report = self.good is None or now - self.reported >= _SECONDS_BETWEEN_REPORTS
        by_rank = self.world._exchange(
            "start an update", (self.done() >= 1, save, report, signals[0] if signals else 0)
        )
        finish, save, report, _ = by_rank[0]
        stop = max(received for *_, received in by_rank)
        return finish, save or stop, report or save or stop, stop

    def train(self, signals: list[int]) -> int:
        training = self.training
        while True:
            finish, save, report, stop = self.decide(signals)
            if finish:
                break
            extra = training.extra() if report else {}  # before dropout moves the random state on
            loss, state, characters = training.differentiate()
            self.losses.append(loss)
            self.characters += characters
            if report:
                self.report_loss(extra, save)
            if stop:
                if self.is_root:
                    updates = training.position.updates
                    print(f"Stopped after {updates:,} updates. Go on with --resume --out {self.path}", file=sys.stderr)
                return 128 + stop
            training.update(state)
            if training.window == 0:
                self.validate()
        if training.window or training.position.updates == self.first_update:
            self.validate()
        return 0
