"""`to_c`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnx._core.convert import host_array
from rnnx._engine import inputs
from rnnx._files import PathLike, write_atomically
from rnnx.interop._c import source
from rnnx.interop._c.program import Program
from rnnx.interop._c.writer import program_of
from rnnx.interop._exporting import exportable, for_its_input, precision, specs
from rnnx.nn._module.checks import as_input

WEIGHTS = ("float32", "int8")


class Report(NamedTuple):
    weight_bytes: int
    state_bytes: int  # of one stream, with its scratch space
    error: float | None  # what int8 weights change in the example's outputs, relative to their norm


def _relative_error(got: Program, want: Program, example: Any, batch_first: bool) -> float:
    arrays = {key: host_array(part) for key, part in inputs.named(as_input(example)).items()}
    if len({array.shape[:2] for array in arrays.values()}) > 1 or not all(array.size for array in arrays.values()):
        shapes = ", ".join(str(array.shape) for array in arrays.values())
        raise ValueError(f"to_c measures int8's error on an example with one number of steps, above 0; got {shapes}.")
    x = {key: array.swapaxes(0, 1) if batch_first else array for key, array in arrays.items()}
    a, b = (np.concatenate(program.interpret(x), axis=None, dtype=np.float64) for program in (got, want))
    differs = a != b  # an output may be infinite, as a forbidden transition's score is
    return float(np.linalg.norm(a[differs] - b[differs]) / (np.linalg.norm(b[np.isfinite(b)]) or 1))


def export(model: Any, path: Path, example: Any, weights: str, lists: Mapping[str, Sequence[int]]) -> Report:
    """`to_c`, with a macro in the header for each of `lists`."""
    if weights not in WEIGHTS:
        raise ValueError(f"to_c's weights must be {' or '.join(map(repr, WEIGHTS))}; got {weights!r}.")
    if not path.name or path.suffix.lower() == ".h" or path.is_dir() or path.with_suffix(".h").is_dir():
        raise ValueError(f"to_c needs a path for the source, as model.c, and writes a header beside it; got {path}.")
    with exportable("to_c", model) as ours:
        dtype, in_int8, error = precision(ours, example), weights == "int8", None
        program = for_its_input("to_c", ours, example, lambda x: program_of(ours, x, dtype, in_int8))
        if in_int8 and example is not None:
            exact = program_of(ours, specs("to_c", example, 2), dtype, in_int8=False)
            error = _relative_error(program, exact, example, ours.batch_first)
    files = source.files(program, path.stem, error, lists)
    write_atomically(path, files.source.encode())
    write_atomically(path.with_suffix(".h"), files.header.encode())
    return Report(files.weight_bytes, files.state_bytes, error)


def to_c(model: Any, path: PathLike, *, example: Any = None, weights: str = "float32") -> Report:
    """Writes a model as one C99 file with no dependency, and a header beside it.

    The C computes what `model.step` does in eval mode, in float32 and for one stream. A model that looks ahead, draws
    random numbers, needs a context or cannot be fused is refused, and nothing is written.

    Args:
        model: A cell, a recurrent layer or a `Sequencer`; or a PyTorch layer from `fuse` or `convert`.
        path: The C file to write. Its stem starts every name: "amp.c" has `amp_state`, `amp_reset`, `amp_step` and
            `amp_run`, which "amp.h" declares and describes.
        example: An input, (steps, batch, ...), or a dict of them. It is needed if the weights do not show what the
            model takes, and to measure the error of int8.
        weights: "float32"; or "int8", which stores each matrix in 8 bits, with a scale for each output.

    Returns:
        A named tuple of `weight_bytes`, `state_bytes` and `error`. The error is the norm of what int8 changes in the
            outputs for `example`, over their norm. It is None for float32, and without an example.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        model = nn.Sequencer(nn.LSTM(1, 16), nn.Linear(16, 1))
        report = rnnx.interop.to_c(model, "amp.c", example=rnnx.randn(20, 1, 1), weights="int8")
        assert report.error < 0.05
        ```
    """
    return export(model, Path(path), example, weights, {})
