"""Where a command writes, checked before it starts its work."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rnnx._files import remove_drafts


def check_writable(path: Path, option: str) -> None:
    if path.is_dir():
        raise ValueError(f"{option} must name a file, but {path} is a folder. Add a file's name to it.")
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise ValueError(f"{option} must be in a folder that can be written; {path}: {error.strerror}.") from None


def same_file(first: Path | None, second: Path) -> bool:
    """Under any name or link, or the same path if there is no file yet. None is standard input."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(os.stat(sys.stdin.fileno() if first is None else first), os.stat(second))
    return first is not None and os.path.realpath(first) == os.path.realpath(second)


def check_apart(outputs: Mapping[str, Path | None], texts: Sequence[Path | None] = ()) -> None:
    """Raises if one option's output file would replace a text, or another option's file."""
    taken = [(f"the text {text or 'on standard input'}", text) for text in texts]
    for option, path in outputs.items():
        if path is None:
            continue
        for what, other in taken:
            if same_file(other, path):
                raise ValueError(f"{option} {path} would replace {what}. Give {option} a file of its own.")
        taken.append((f"the file of {option}", path))


def model_path(args: argparse.Namespace, texts: Sequence[Path | None]) -> Path:
    """A path that can be written, and where no text and no earlier model is lost."""
    path: Path = args.out or Path("model.safetensors")
    check_writable(path, "--out")
    keep = not (args.resume or args.overwrite)
    if keep and not args.out and path.exists():
        path = next(p for n in itertools.count(2) if not (p := Path(f"model-{n}.safetensors")).exists())
    check_apart({"--out": path, "--plot": args.plot}, texts)
    if keep and path.exists():
        raise ValueError(f"{path} exists. Pass --resume to go on from it, --overwrite to replace it, or another --out.")
    remove_drafts(path)
    return path
