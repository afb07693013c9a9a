"""Where a command writes, checked before it starts its work."""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from pathlib import Path

from rnnx._files import remove_drafts


def check_writable(path: Path, option: str) -> None:
    if path.is_dir():
        raise ValueError(f"{option} must name a file, but {path} is a folder. Add a file's name to it.")
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise ValueError(f"{option} must be in a folder that can be written; {path}: {error.strerror}.") from None


def model_path(args: argparse.Namespace) -> Path:
    """A place that can be written, and where no earlier model is lost."""
    path: Path = args.out or Path("model.safetensors")
    check_writable(path, "--out")
    if path.exists() and not (args.resume or args.overwrite):
        if args.out:
            raise ValueError(
                f"{path} exists. Pass --resume to go on from it, --overwrite to replace it, or another --out."
            )
        path = next(p for n in itertools.count(2) if not (p := Path(f"model-{n}.safetensors")).exists())
    remove_drafts(path)
    return path
