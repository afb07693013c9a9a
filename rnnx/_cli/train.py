"""Train a character model on a text."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import rnnx
from rnnx._cli import plot
from rnnx._cli.arguments import COUNT, SEED, number
from rnnx._cli.char_model import CELLS, Architecture, read_model
from rnnx._cli.destination import model_path
from rnnx._cli.progress import progress
from rnnx._cli.run import DEFAULT_EPOCHS, Run, held_signals
from rnnx._cli.text import Text, read_text, text_files
from rnnx._cli.training import Recipe, Training, is_resumable
from rnnx._files import Contents
from rnnx.backends.runtime.precision import LEVELS
from rnnx.distributed import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="*", metavar="TEXT", help="files, gzipped or not; folders; or - (default: Python's own manual)")
    add("--encoding", help="of the text (default: UTF-8, or what a byte-order mark says)")
    add("--out", type=Path, metavar="FILE", help="the model (default: model.safetensors, or the next free number)")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="go on from --out, or start afresh if it does not exist yet")
    existing("--overwrite", action="store_true", help="replace an existing --out")
    add("--save-every", type=number(float, 0), default=300, metavar="SECONDS", help="and each epoch (default: 300)")
    add("--plot", type=Path, metavar="FILE", help="draw the loss curves there, at each save")
    add("--seed", type=SEED, default=0, help="for the initial weights and dropout (default: 0)")
    add("--precision", choices=LEVELS, type=str.lower, help="of matmuls, in this run alone (default: highest)")

    add = parser.add_argument_group(
        "when to stop", f"At the first that is reached; with none, {DEFAULT_EPOCHS} epochs."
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
    add("--batch", type=COUNT, metavar="N", help=f"streams of text, over all ranks (default: {Recipe.batch})")
    add("--steps", type=COUNT, metavar="N", help=f"characters of a stream in one update (default: {Recipe.steps})")
    add("--lr", type=number(float, 0), metavar="RATE", help=f"Adam's learning rate (default: {Recipe.lr})")


def _given(args: argparse.Namespace, kind: type[Any]) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(kind))
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _resumed(
    args: argparse.Namespace, text: Text, path: Path, world: World, architecture: Architecture, contents: Contents
) -> Training:
    run = contents.extra.get("training")
    if run is None or contents.optimizer is None:
        raise ValueError(f"{path} holds a model but no state of training, so it cannot be resumed.")
    if not is_resumable(run):
        raise ValueError(f"{path} has a damaged state of training, so it cannot be resumed. Use an earlier save.")
    if run["text"] != text.fingerprint():
        raise ValueError(f"{path} was trained on another text. To resume, give the same; otherwise use another --out.")
    saved = {**vars(architecture), **run["recipe"]}
    for name, value in (_given(args, Architecture) | _given(args, Recipe)).items():
        if name != "lr" and value != saved[name]:
            raise ValueError(f"{path} was trained with --{name} {saved[name]}, not {value}. Leave that option out.")
    training = Training(text, architecture, Recipe(**run["recipe"] | _given(args, Recipe)), world)
    training.restore(contents.weights, contents.optimizer, contents.extra)
    if world.rank == 0:
        print(f"resuming {path} after {training.position.updates:,} updates")
    return training


def _text(args: argparse.Namespace, world: World) -> Text:
    read = functools.partial(read_text, args.text, args.encoding, args.plot)
    if "-" in args.text:  # only rank 0 has the standard input
        text: Text = world._from_first("read the text", None if world.rank else read())
        return text
    text = read()
    world._agree("text", f"{len(text.ids):,} characters (checksum {text.fingerprint():08x})")
    return text


def _introduce(training: Training, text: Text, path: Path) -> None:
    model, shape, world = training.model, training.architecture, training.world
    (record,) = rnnx.explain(model, training.streams[0][0][:1, training.rows])
    ranks = world._exchange("name its device", (str(rnnx.device()), f"{record.path} ({record.reason})"))
    if world.rank:
        return
    devices, paths = zip(*ranks, strict=True)
    print(f"device: {devices[0]}" if world.size == 1 else f"devices of {world.size} ranks: {', '.join(devices)}")
    print(f"text: {len(text.ids):,} characters, {len(text.vocabulary)} different")
    size = sum(math.prod(parameter.shape) for parameter in model.parameters())
    print(f"model: {shape.cell.upper()} {shape.layers} x {shape.hidden}, {size:,} parameters, saved to {path}")
    print(f"path: {', '.join(dict.fromkeys(paths))}", flush=True)


def run(args: argparse.Namespace) -> int:
    before = rnnx.get_float32_matmul_precision()
    rnnx.set_float32_matmul_precision(args.precision or before)
    try:
        return _train(args)
    finally:
        rnnx.set_float32_matmul_precision(before)


def _train(args: argparse.Namespace) -> int:
    world, path, saved = rnnx.distributed.init(), None, None
    if world.rank == 0:  # the others may be on hosts that see neither file
        path = model_path(args, text_files(args.text, args.plot))
        if args.plot:
            plot.check(args.plot)
        saved = read_model(path) if args.resume and path.exists() else None
    path, saved = world._from_first("find the model", (path, saved))
    rnnx.device()
    text = _text(args, world)
    rnnx.manual_seed(args.seed)
    if saved:
        training = _resumed(args, text, path, world, *saved)
    else:
        architecture = Architecture(text.vocabulary, **_given(args, Architecture))
        training = Training(text, architecture, Recipe(**_given(args, Recipe)), world)
    world._agree("model", dataclasses.replace(training.architecture, vocabulary=""))
    world._agree("recipe", training.recipe)
    world.broadcast(training.model)

    with held_signals() as signals:
        _introduce(training, text, path)
        with contextlib.nullcontext(lambda done, text: None) if world.rank else progress() as report:
            return Run(args, training, path, report).train(signals)
