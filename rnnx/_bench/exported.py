"""The family of exported layers: one stream on one core, a frame to a call."""

from __future__ import annotations

import ctypes
import importlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rnnx import interop, nn
from rnnx._bench.cases import TIMED_RATE, Sizes, Work
from rnnx.backends.cpu.compiler import INSTALL_ADVICE, Compiler, candidates
from rnnx.interop._common import reordered
from rnnx.interop._onnx.graph import OPSET, Graph
from rnnx.interop._onnx.layers import OPERATORS, onnx_module

# Through a volatile pointer each frame is a real call, as it would be from another file.
_CALLER = """
void stream(const float *x, float *y, int steps)
{
    static layer_state state;
    int (*volatile step)(layer_state *, const float *, float *) = layer_step;
    layer_reset(&state);
    for (int t = 0; t < steps; ++t) step(&state, x + t * LAYER_INPUTS, y + t * LAYER_OUTPUTS);
}
"""


class Problem:
    trains = False

    def __init__(self, case: str, shape: Sizes) -> None:
        self.case, self.kind, rng = case, case.removeprefix("c_").upper(), np.random.default_rng(1)
        self.steps, self.inputs, self.hidden = shape
        rows = len(OPERATORS[self.kind].gates) * self.hidden
        shapes: dict[str, Sizes] = {"weight_ih": (rows, self.inputs), "weight_hh": (rows, self.hidden)}
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        bound = self.hidden**-0.5
        self.weights = {name: rng.uniform(-bound, bound, size).astype(np.float32) for name, size in shapes.items()}
        self.x = rng.standard_normal((self.steps, self.inputs), np.float32)

    def tiny(self) -> Problem:
        return Problem(self.case, (2, 3, 5))

    def checked(self, work: Work) -> Sequence[Any]:
        return work(TIMED_RATE)

    def operations(self) -> int:
        return 2 * self.steps * len(self.weights["bias_ih"]) * (self.inputs + self.hidden)


def with_rnnx(problem: Problem) -> tuple[Work, str]:
    if not (commands := candidates()):
        raise ValueError(f"The case {problem.case} needs a C compiler. {INSTALL_ADVICE}")
    layer = getattr(nn, problem.kind)(problem.inputs, problem.hidden)
    layer.load_state_dict({f"{name}_l0": weight for name, weight in problem.weights.items()})
    with tempfile.TemporaryDirectory(prefix="rnnx-") as folder:
        interop.to_c(layer, path := Path(folder) / "layer.c")
        stream = Compiler(commands[0]).load("an exported layer", path.read_text() + _CALLER).procedure("stream")
    y = np.zeros((problem.steps, problem.hidden), np.float32)

    def work(rate: float) -> list[Any]:
        stream(ctypes.c_void_p(problem.x.ctypes.data), ctypes.c_void_p(y.ctypes.data), problem.steps)
        return [y]

    return work, "c"


def onnx_session(problem: Problem) -> Any:
    """One node, from x and the states to the states after it, on one thread."""
    runtime, helper = importlib.import_module("onnxruntime"), onnx_module().helper
    g, operator = Graph(problem.x.dtype), OPERATORS[problem.kind]

    def constant(*names: str) -> str:
        parts = [reordered(problem.weights[name], operator.own_gates, operator.gates) for name in names]
        return g.constant(np.concatenate(parts)[None])

    starts, options = (["h", "c"], {}) if problem.kind == "LSTM" else (["h"], {"linear_before_reset": 1})
    operands = ["x", constant("weight_ih"), constant("weight_hh"), constant("bias_ih", "bias_hh"), "", *starts]
    finals = [f"next_{name}" for name in starts]
    node = helper.make_node(problem.kind, operands, ["", *finals], hidden_size=problem.hidden, **options)
    ends = [[g.described(name, None) for name in names] for names in (["x", *starts], finals)]
    graph = helper.make_graph([node], problem.case, *ends, g.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])


def with_onnxruntime(problem: Problem, device: str) -> Work:
    session = onnx_session(problem)
    names = [entry.name for entry in session.get_inputs()]
    zeros = [np.zeros((1, 1, problem.hidden), np.float32)] * (len(names) - 1)

    def work(rate: float) -> list[Any]:
        state, outputs = zeros, []
        for frame in problem.x[:, None, None]:
            state = session.run(None, dict(zip(names, (frame, *state), strict=True)))
            outputs.append(state[0])
        return [np.concatenate(outputs)[:, 0]]

    return work
