"""Write a model from `rnnx train` as C or as ONNX."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from rnnx import interop, nn
from rnnx._cli.char_model import read_model
from rnnx._cli.destination import check_writable, same_file
from rnnx._cli.sample import generate
from rnnx.interop._c import exporter

_EXAMPLE_LENGTH = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--to", choices=("c", "onnx"), type=str.lower, required=True)
    add("--out", type=Path, metavar="FILE", help="C gets a header beside it (default: MODEL, with .c or .onnx)")
    add("--weights", choices=exporter.WEIGHTS, type=str.lower, default="float32", help="in C (default: float32)")
    add("--overwrite", action="store_true", help="replace files that exist")


def _check_outputs(args: argparse.Namespace, paths: list[Path]) -> None:
    for path in paths:
        check_writable(path, "--out")
        if same_file(Path(args.model), path):
            raise ValueError(f"{path} would replace the model. Give --out a file of its own.")
        if path.is_file() and not args.overwrite:
            raise ValueError(f"{path} exists. Pass --overwrite to replace it, or another --out.")


def _to_c(model: nn.Sequencer, vocabulary: str, path: Path, args: argparse.Namespace) -> None:
    example = None
    if args.weights == "int8":
        example = np.array(list(generate(model, args.model, [0], _EXAMPLE_LENGTH, temperature=1, seed=0)))[:, None]
    report = exporter.export(model, path, example, args.weights, {"VOCABULARY": list(map(ord, vocabulary))})
    print(f"Wrote {path} and {path.with_suffix('.h')}.")
    print(f"The weights take {report.weight_bytes:,} bytes, and a stream's state {report.state_bytes:,}.")
    if report.error is not None:
        print(f"On {_EXAMPLE_LENGTH} characters of the model's own, int8 changes its scores by {report.error:.2%}.")


def run(args: argparse.Namespace) -> int:
    if args.to == "onnx" and args.weights != "float32":
        raise ValueError(f"--weights {args.weights} is only for C. Leave it out, or pass --to c.")
    architecture, contents = read_model(args.model)
    path = args.out or Path(args.model).with_suffix(f".{args.to}")
    _check_outputs(args, [path, path.with_suffix(".h")] if args.to == "c" and path.name else [path])
    model = architecture.build().eval()
    model.load_state_dict(contents.weights)
    if args.to == "c":
        _to_c(model, architecture.vocabulary, path, args)
        return 0
    try:
        interop.to_onnx(model, path, state=True)
    except ImportError as error:
        raise ValueError(str(error)) from None
    print(f"Wrote {path}. An id is a character's index in {json.dumps(architecture.vocabulary)}")
    return 0
