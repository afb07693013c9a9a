"""Charts, which need the `plot` extra."""

from __future__ import annotations

import importlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnnx._cli.destination import check_writable
from rnnx._files import write_atomically


def figure(width: float, height: float) -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure((width, height), layout="constrained")
    except ImportError:
        raise ValueError("--plot needs matplotlib, which is rnnx's plot extra: pip install matplotlib") from None


def check(path: Path) -> None:
    """Before the work starts."""
    kinds = figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot must name a picture that ends in .png, .svg or .pdf; got {path}.")
    check_writable(path, "--plot")


def save(drawn: Any, path: Path) -> None:
    picture = io.BytesIO()
    drawn.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_atomically(path, picture.getvalue())


def losses(path: Path, training: Sequence[Sequence[float]], validation: Sequence[Sequence[float]]) -> None:
    """Each curve is (updates, loss) points."""
    drawn = figure(7, 4)
    axes = drawn.subplots()
    for label, points, style in (("training", training, "-"), ("validation", validation, "o-")):
        axes.plot([point[0] for point in points], [point[1] for point in points], style, label=label)
    axes.set(xlabel="updates", ylabel="loss (nats per character)")
    axes.grid(alpha=0.3)
    axes.legend()
    save(drawn, path)
