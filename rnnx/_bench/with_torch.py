"""The problems in PyTorch."""

from __future__ import annotations

import importlib
from typing import Any

from rnnx._bench.cases import Work
from rnnx._bench.problem import MAX_NORM, VOCABULARY, Problem, custom_step

torch: Any = importlib.import_module("torch")


def _custom(weights: dict[str, Any], layers: int, x: Any) -> Any:
    for layer in range(layers):
        wx, wh, bias, peephole = (weights[f"{n}_l{layer}"] for n in ("weight_ih", "weight_hh", "bias_ih", "peephole"))
        h = c = x.new_zeros(x.shape[1], len(peephole))
        outputs = []
        for projected in torch.nn.functional.linear(x, wx, bias).unbind():
            h, c = custom_step(projected.chunk(3, -1), (h @ wh.T).chunk(3, -1), c, peephole, torch.sigmoid, torch.tanh)
            outputs.append(h)
        x = torch.stack(outputs)
    return x


def model_of(problem: Problem) -> Any:
    _, _, inputs, hidden, layers = problem.shape
    weights = {name: torch.from_numpy(weight) for name, weight in problem.weights().items()}
    if problem.case == "custom":
        return torch.nn.ParameterDict(weights)
    kind = torch.nn.GRU if problem.case == "gru" else torch.nn.LSTM
    model = kind(inputs, hidden, layers, bidirectional=problem.directions == 2)
    if problem.outputs:
        model = torch.nn.ModuleList([model, torch.nn.Linear(hidden, problem.outputs)])
    if problem.case == "recipe":
        model.insert(0, torch.nn.Embedding(VOCABULARY, inputs))
    model.load_state_dict(weights)
    return model


def _forward(problem: Problem, model: Any, x: Any) -> Any:
    if problem.case == "custom":
        return _custom(model, problem.shape.layers, x)
    if problem.case == "ragged":
        packed = model(torch.nn.utils.rnn.pack_padded_sequence(x, problem.lengths, enforce_sorted=False))[0]
        return torch.nn.utils.rnn.pad_packed_sequence(packed, total_length=len(x))[0]
    if problem.case == "bf16":
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x.bfloat16())[0].float()  # given float32, it fails on a processor that lacks bfloat16
    if problem.case == "recipe":
        return model[2](model[1](model[0](x))[0])
    return model[1](model[0](x)[0]) if problem.outputs else model(x)[0]


def _stream(problem: Problem, model: Any, device: str) -> Work:
    """With cells, which take a single step faster than the layer does."""
    (lstm, output), frames, cells = model, problem.data()[0], []
    for layer in range(lstm.num_layers):
        cell = torch.nn.LSTMCell(lstm.hidden_size if layer else lstm.input_size, lstm.hidden_size, device=device)
        cell.load_state_dict({name: getattr(lstm, f"{name}_l{layer}") for name in cell.state_dict()})
        cells.append(cell)
    on_card = device != "cpu"

    def work(rate: float) -> list[Any]:
        states, outputs = [None] * len(cells), []
        with torch.inference_mode():
            for frame in frames:
                y = torch.from_numpy(frame).to(device) if on_card else torch.from_numpy(frame)
                for layer, cell in enumerate(cells):
                    y, _ = states[layer] = cell(y, states[layer])
                outputs.append((output(y).cpu() if on_card else output(y)).numpy())
        return [outputs]

    return work


def prepare(problem: Problem, device: str) -> Work:
    return work_of(model_of(problem).to(device), problem, device)


def work_of(model: Any, problem: Problem, device: str) -> Work:
    torch.backends.cudnn.allow_tf32 = False
    case = problem.case
    if problem.streams:
        return _stream(problem, model, device)
    x, wanted = (torch.from_numpy(array).to(device) for array in problem.data())
    x.requires_grad_(not problem.outputs)
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, fused=True) if case in MAX_NORM else torch.optim.SGD(parameters)

    def train(rate: float) -> list[Any]:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        x.grad = None
        y = _forward(problem, model, x)
        if case == "recipe":
            torch.nn.functional.cross_entropy(y.flatten(0, 1), wanted.flatten()).backward()
        elif case == "update":
            y = torch.nn.functional.mse_loss(y, wanted)
            y.backward()
        else:
            y.backward(wanted)
        second = torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM[case]) if case in MAX_NORM else x.grad
        optimizer.step()
        return [y.detach(), second]

    def work(rate: float) -> list[Any]:
        with torch.set_grad_enabled(problem.trains):
            results = train(rate) if problem.trains else [_forward(problem, model, x)]
        if x.is_cuda:
            torch.cuda.synchronize(device)
        return results

    return work
