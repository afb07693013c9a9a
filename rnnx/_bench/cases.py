"""The table of cases, and the other libraries that race in them.

A case is a row here. What it computes is in its family, a module of this package with these names:

    Problem(case, shape)        the data, with `checked(work)`, `operations()` and `tiny()`
    with_rnnx(problem)          the work, and the path that it takes
    with_PEER(problem, device)  the work as that library's own users would write it. It imports the library itself
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# One repetition at a learning rate, which has finished when it returns.
Work = Callable[[float], Sequence[Any]]
Sizes = tuple[int, ...]

TIMED_RATE = 1e-9  # every update writes the weights, and leaves them much as they were
# Each peer's packages. All but PyTorch run only on the CPU.
PEERS = {"torch": ("torch",), "jax": ("jax",), "jax_remat": ("jax",), "onnxruntime": ("onnxruntime", "onnx")}


class Case(NamedTuple):
    about: str
    shapes: Sequence[str]
    peers: Sequence[str] = ("torch", "jax")
    family: str = "layers"
    sizes: str = "steps x batch x inputs x hidden x layers"
    tolerance: float = 1e-4  # within which the contenders must agree
    needs: str = "rnnx"  # a package without which rnnx itself cannot run it

    def takes(self, shape: Sizes) -> bool:
        return len(shape) == len(self.sizes.split(" x "))


def _cell(about: str, sizes: str, *shapes: str) -> Case:
    peers = "torch", "jax", "jax_remat"
    return Case(f"a training step of {about}", shapes, peers, "cells", f"steps x batch x {sizes}")


def _convolution(extent: str, *shapes: str) -> Case:
    sizes = f"{extent} x inputs x outputs x kernel x stride"
    return Case("a convolution of 16 rows, and its gradients", shapes, ["torch"], "operations", sizes)


def _converted(case: str) -> Case:
    about = f"the case {case} as a PyTorch model, through interop.convert"
    return Case(about, _LARGE, ["torch"], "converted", needs="torch")


def _exported(layer: str) -> Case:
    shapes = [f"2000x{sizes}" for sizes in ("1x16", "8x32", "1x40", "40x64", "32x128", "64x256")]
    about = f"a stream through {layer} from interop.to_c, on one core and a frame to a call"
    return Case(about, shapes, ["onnxruntime"], "exported", "steps x inputs x hidden")


_LARGE = ("200x8x32x64x1", "50x50x65x128x2", "100x16x201x256x1", "64x64x512x512x1", "35x20x650x650x2")
_STREAMS = ("100x1x1x16x1", "100x1x128x128x1", "100x1x64x128x2", "100x1x256x256x3", "100x16x64x256x1")
_SMALL = ("30x1x40x100x2", "20x8x8x32x1", "10x32x16x64x2")
_VARYING = ("20x8x16x32x1", "40x32x50x100x1", "30x16x64x64x2")
CASES = {
    "lstm": Case("a training step: forward, the gradients of the input and the weights, and SGD", _LARGE),
    "gru": Case("the same, for a GRU", _LARGE),
    "custom": Case("the same, for a cell that no library has built in", _LARGE),
    "bridge": Case("the same cell as a PyTorch module, through interop.fuse", _LARGE, family="bridge", needs="torch"),
    "ragged": Case("the same as lstm, for a bidirectional LSTM on rows of unequal length", _LARGE),
    "bf16": Case(
        "the step of lstm at medium precision, and under PyTorch's autocast", _LARGE, ["torch"], tolerance=2e-2
    ),
    "infer": Case("an LSTM, forward only", _LARGE, ["torch", "onnxruntime"]),
    "convert_lstm": _converted("lstm"),
    "convert_gru": _converted("gru"),
    "convert_infer": _converted("infer"),
    "recompute": Case("the step of lstm, with recompute=True in rnnx", ["8000x24x192x192x1"], ["torch"]),
    "recipe": Case(
        "an update of the character model: embedding, LSTM, output, loss, clipping and Adam",
        ["50x50x64x128x2"],
        ["torch"],
    ),
    "step": Case(
        "a stream through an LSTM and a linear output, a frame to a call, from NumPy to NumPy", _STREAMS, ["torch"]
    ),
    "captured": Case("the same, through rnnx.capture", _STREAMS, ["torch", "onnxruntime"]),
    "update": Case("a small update of that model with its loss, clipping and Adam, through rnnx.capture", _SMALL),
    "lengths": Case("20 updates of that model, with Adam, each on new lengths", _VARYING, ["torch"], "varying"),
    "captured_lengths": Case("the same, through rnnx.capture", _VARYING, ["torch"], "varying"),
    "serve": Case(
        "ticks of a server, each a step of that model on 1 to `batch` streams",
        ["200x128x40x128x2", "200x48x16x32x1"],
        ["torch", "onnxruntime"],
        "varying",
    ),
    "c_lstm": _exported("an LSTM"),
    "c_gru": _exported("a GRU"),
    "mamba": _cell("a selective state-space layer", "channels x state", "256x8x256x16", "1000x2x96x8"),
    "scan": Case(
        "the same layer in PyTorch, through interop.scan, on the device of PyTorch's tensors",
        ["256x8x256x16", "1000x2x96x8"],
        ["torch"],
        "scanned",
        "steps x batch x channels x state",
        needs="torch",
    ),
    "deltanet": _cell("the gated delta rule", "heads x size", "256x8x4x64", "500x16x2x16"),
    "attention": _cell("a GRU decoder with additive attention", "source x hidden", "30x32x40x256", "20x64x12x96"),
    "crf": _cell("a CRF's forward algorithm", "tags x chains", "40x32x45x1", "200x8x17x1"),
    "speech": Case(
        "an update of the speech recogniser: convolution, batch norm, bidirectional LSTM, CTC, clipping and Adam",
        ["260x16x81x96"],
        ["torch"],
        "speech",
        "frames x batch x inputs x hidden",
    ),
    "conv1d": _convolution("steps", "260x81x96x11x4", "200x256x256x3x1"),
    "conv2d": _convolution("side", "120x1x32x3x2", "32x32x64x3x1"),
    "ctc": Case(
        "CTC and its gradient",
        ["65x16x5x11", "400x32x80x30", "150x16x20x2000"],
        ["torch"],
        "operations",
        "steps x batch x labels x classes",
        tolerance=1e-3,  # in float32, PyTorch's gradient loses digits as the steps grow
    ),
}


def _family(case: str) -> Any:
    return importlib.import_module(f"rnnx._bench.{CASES[case].family}")


def problem(case: str, shape: Sizes) -> Any:
    return _family(case).Problem(case, shape)


def prepare(contender: str, problem: Any, device: str) -> tuple[Work, str]:
    """A peer's work on that device; or, under any other name, rnnx's on the default one, with its path."""
    family = _family(problem.case)
    if contender in PEERS:
        return getattr(family, f"with_{contender}")(problem, device), ""
    prepared: tuple[Work, str] = family.with_rnnx(problem)
    return prepared
