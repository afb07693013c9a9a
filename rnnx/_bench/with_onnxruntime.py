"""The problems in onnxruntime, as a graph with no node to spare."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from rnnx._bench.cases import Work
from rnnx._bench.problem import Problem
from rnnx.backends.array import FLOAT32
from rnnx.backends.runtime import placement
from rnnx.interop._common import reordered
from rnnx.interop._onnx.graph import OPSET, Graph
from rnnx.interop._onnx.layers import OPERATORS, onnx_module

runtime: Any = importlib.import_module("onnxruntime")


def session_of(problem: Problem) -> Any:
    """From x, and for a stream each layer's h and c, to the output and the same states."""
    weights = {name.removeprefix("0."): weight for name, weight in problem.weights().items()}
    g, helper, lstm = Graph(FLOAT32), onnx_module().helper, OPERATORS["LSTM"]

    def constant(*names: str) -> str:
        return g.constant(np.concatenate([reordered(weights[n], lstm.own_gates, lstm.gates) for n in names])[None])

    y, starts, finals = "x", [], []
    for layer in range(problem.shape.layers):
        own = [g.name("state"), g.name("state")] if problem.streams else []
        matrices = constant(f"weight_ih_l{layer}"), constant(f"weight_hh_l{layer}")
        inputs = [y, *matrices, constant(f"bias_ih_l{layer}", f"bias_hh_l{layer}"), "", *own]
        y, *lasts = g.several("LSTM", inputs, 1 + len(own), hidden_size=problem.shape.hidden)
        y = lasts[0] if problem.streams else g("Squeeze", y, g.ints(1))  # after one step, h is the output
        starts += own
        finals += lasts
    if problem.outputs:
        y = g("Add", g("MatMul", y, g.constant(weights["1.weight"].T)), g.constant(weights["1.bias"]))
    ends = [[g.described(name, None) for name in names] for names in (["x", *starts], [y, *finals])]
    graph = helper.make_graph(g.nodes, problem.case, *ends, g.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = placement.core_count()
    return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def prepare(problem: Problem, device: str) -> Work:
    session, x = session_of(problem), problem.data()[0]
    names = [entry.name for entry in session.get_inputs()]
    zeros = [np.zeros((1, problem.shape.batch, problem.shape.hidden), np.float32)] * (len(names) - 1)

    def stream(rate: float) -> list[Any]:
        state, outputs = zeros, []
        for frame in x[:, None]:
            y, *state = session.run(None, dict(zip(names, (frame, *state), strict=True)))
            outputs.append(y[0])
        return [outputs]

    return stream if problem.streams else lambda rate: list(session.run(None, {"x": x}))
