"""The problems in PyTorch, JAX and onnxruntime, each written as its own users would."""

from __future__ import annotations

import functools
import importlib
import tempfile
from pathlib import Path
from typing import Any

from rnnx import interop, nn
from rnnx._bench.problem import RATE, VOCABULARY, Problem, Work, custom_step
from rnnx.backends import placement


def _torch_custom(torch: Any, weights: dict[str, Any], layers: int, x: Any) -> Any:
    for layer in range(layers):
        wx, wh, bias, peephole = (weights[f"{n}_l{layer}"] for n in ("weight_ih", "weight_hh", "bias_ih", "peephole"))
        h = c = x.new_zeros(x.shape[1], len(peephole))
        outputs = []
        for projected in torch.nn.functional.linear(x, wx, bias).unbind():
            h, c = custom_step(projected.chunk(3, -1), (h @ wh.T).chunk(3, -1), c, peephole, torch.sigmoid, torch.tanh)
            outputs.append(h)
        x = torch.stack(outputs)
    return x


def with_torch(problem: Problem, device: str) -> Work:
    torch = importlib.import_module("torch")
    torch.backends.cudnn.allow_tf32 = False
    (steps, _, inputs, hidden, layers), case, rnn = problem.shape, problem.case, torch.nn.utils.rnn
    weights = {name: torch.from_numpy(weight) for name, weight in problem.weights().items()}
    if case == "custom":
        model = torch.nn.ParameterDict(weights)
    else:
        model = (torch.nn.GRU if case == "gru" else torch.nn.LSTM)(
            inputs, hidden, layers, bidirectional=case == "ragged"
        )
        if case == "recipe":
            model = torch.nn.ModuleList(
                [torch.nn.Embedding(VOCABULARY, inputs), model, torch.nn.Linear(hidden, VOCABULARY)]
            )
        model.load_state_dict(weights)
    model.to(device)
    x, wanted = (torch.from_numpy(array).to(device) for array in problem.data())
    x.requires_grad_(case != "recipe")
    optimizer = (torch.optim.Adam if case == "recipe" else torch.optim.SGD)(model.parameters(), lr=RATE)

    def forward() -> Any:
        if case == "ragged":
            packed = model(rnn.pack_padded_sequence(x, problem.lengths, enforce_sorted=False))[0]
            return rnn.pad_packed_sequence(packed, total_length=steps)[0]
        if case == "recipe":
            return model[2](model[1](model[0](x))[0])
        return _torch_custom(torch, model, layers, x) if case == "custom" else model(x)[0]

    def work() -> list[Any]:
        optimizer.zero_grad()
        x.grad = None
        with torch.set_grad_enabled(case != "infer"):
            results = [forward()]
        if case == "recipe":
            torch.nn.functional.cross_entropy(results[0].flatten(0, 1), wanted.flatten()).backward()
            results.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 5))
        elif case != "infer":
            results[0].backward(wanted)
            results.append(x.grad)
        if case != "infer":
            optimizer.step()
        if x.is_cuda:
            torch.cuda.synchronize(device)
        return results

    return work


def with_jax(problem: Problem, device: str) -> Work:
    jax, jnp = importlib.import_module("jax"), importlib.import_module("jax.numpy")
    jax.config.update("jax_platforms", device)
    sigmoid, (_, batch, _, hidden, layers) = jax.nn.sigmoid, problem.shape

    def advance(w: dict[str, Any], state: tuple[Any, Any], projected: Any) -> tuple[tuple[Any, Any], Any]:
        h, c = state
        a, b = (jnp.split(v, problem.gates, -1) for v in (projected, h @ w["weight_hh"].T + w.get("bias_hh", 0)))
        if problem.case == "custom":
            h, c = custom_step(a, b, c, w["peephole"], sigmoid, jnp.tanh)
        elif problem.case == "gru":
            candidate = jnp.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])
            h = candidate + sigmoid(a[1] + b[1]) * (h - candidate)
        else:
            c = sigmoid(a[1] + b[1]) * c + sigmoid(a[0] + b[0]) * jnp.tanh(a[2] + b[2])
            h = sigmoid(a[3] + b[3]) * jnp.tanh(c)
        return (h, c), h

    def forward(weights: dict[str, Any], x: Any) -> Any:
        for layer in range(layers):
            w = {name.rpartition("_")[0]: value for name, value in weights.items() if name.endswith(f"_l{layer}")}
            start = jnp.zeros((batch, hidden))
            x = jax.lax.scan(functools.partial(advance, w), (start, start), x @ w["weight_ih"].T + w["bias_ih"])[1]
        return x

    def update(weights: dict[str, Any], x: Any, seed: Any) -> Any:
        y, pullback = jax.vjp(forward, weights, x)
        of_weights, of_x = pullback(seed)
        return jax.tree.map(lambda w, g: w - RATE * g, weights, of_weights), y, of_x

    weights, data, compiled = (
        jax.device_put(problem.weights()),
        jax.device_put(problem.data()),
        jax.jit(update, donate_argnums=0),
    )

    def work() -> list[Any]:
        nonlocal weights
        weights, *results = jax.block_until_ready(compiled(weights, *data))
        return list(results)

    return work


def with_onnxruntime(problem: Problem, device: str) -> Work:
    runtime, layer = importlib.import_module("onnxruntime"), nn.LSTM(*problem.shape[2:], device="numpy")
    layer.load_state_dict(problem.weights())
    options, x = runtime.SessionOptions(), problem.data()[0]
    options.intra_op_num_threads = len(placement.usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        interop.to_onnx(layer, path := Path(folder, "lstm.onnx"))
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda: list(session.run(["y"], {"x": x}))


# Name -> how it is set up, the packages that it needs, and its cases. All but PyTorch run only on the CPU.
PEERS = {
    "torch": (with_torch, ["torch"], ("lstm", "gru", "custom", "ragged", "infer", "recipe")),
    "jax": (with_jax, ["jax"], ("lstm", "gru", "custom")),
    "onnxruntime": (with_onnxruntime, ["onnxruntime", "onnx"], ("infer",)),
}
