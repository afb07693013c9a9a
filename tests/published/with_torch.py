"""The same cells in PyTorch: their source run again with `torch` for `rnnx`, and a plain loop over them."""

import builtins
import functools
import importlib.util
import math
import types

import numpy as np

import rnnx
from rnnx._core import random
from tests.helpers import library

torch = library("torch")


class Cell(torch.nn.Module):
    """All that PyTorch lacks. It only keeps the sizes."""

    def __init__(self, state_size, output_size=None):
        super().__init__()
        self.state_size, self.output_size = state_size, output_size


def _with(module, **more):
    extended = types.ModuleType(module.__name__)
    vars(extended).update(more, __getattr__=functools.partial(getattr, module))
    return extended


_NN = _with(torch.nn, Cell=Cell)
_INSTEAD = {"rnnx": _with(torch, nn=_NN), "rnnx.nn": _NN}


@functools.cache
def imported(name):
    """A module of cells, as plain `torch.nn.Module`s."""

    def torch_for_rnnx(name, *args):
        return _INSTEAD[name] if name.startswith("rnnx") else __import__(name, *args)

    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    module.__builtins__ = {**vars(builtins), "__import__": torch_for_rnnx}
    spec.loader.exec_module(module)
    return module


class SameNoise(torch.overrides.TorchFunctionMode):
    """Makes one step's draws in PyTorch from the uniform noise that rnnx gives those positions under `key`."""

    def __init__(self, key, positions, dtype):
        super().__init__()
        self.key, self.positions, self.dtype, self.sites = key, positions, dtype, 0

    def uniform(self, shape):
        key, self.sites = self.key().under(self.sites), self.sites + 1
        noise = random.noise(rnnx.device("numpy"), key, tuple(shape), np.dtype("f"), self.positions)
        return torch.from_numpy(noise.numpy()).to(self.dtype)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        match function.__name__:
            case "rand":
                return self.uniform(args)
            case "rand_like":
                return self.uniform(args[0].shape)
            case "randn_like":
                radius, turn = self.uniform(args[0].shape), self.uniform(args[0].shape)
                return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * turn).cos()
            case "bernoulli":
                return (self.uniform(args[0].shape) < args[0]).to(self.dtype)
            case "multinomial":
                return (args[0] / -self.uniform(args[0].shape).log()).argmax(1, keepdim=True)
        return function(*args, **(kwargs or {}))


def state_shapes(cell):
    sizes = cell.state_size if isinstance(cell.state_size, tuple) else [cell.state_size]
    return [size if isinstance(size, tuple) else (size,) for size in sizes]


def loop(cell, x, states, mask, reset, reverse=False, **context):
    """The outputs and the final states, which come and go as a list of (batch, size). The flags are NumPy's.

    It draws what the next call of a cell in rnnx would, and moves rnnx's random state on as that does.
    """
    (steps, batch), single = mask.shape, not isinstance(cell.state_size, tuple)
    live, cut = torch.from_numpy(mask[..., None]), torch.from_numpy(reset[..., None])
    key, outputs = functools.cache(random.noise_key), [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        if not reverse or t + 1 < steps:
            states = [state.masked_fill(cut[t + reverse], 0) for state in states]
        shaped = tuple(state.view(batch, *shape) for state, shape in zip(states, state_shapes(cell), strict=True))
        step = {name: part[t] for name, part in x.items()} if isinstance(x, dict) else x[t]
        with SameNoise(key, t * batch + np.arange(batch), states[0].dtype):
            result = cell(step, shaped[0] if single else shaped, **context)
        output, new = result if cell.output_size else (result if single else result[0], result)
        outputs[t] = output.flatten(1).masked_fill(~live[t], 0)
        new = [part.flatten(1) for part in ([new] if single else new)]
        states = [torch.where(live[t], a, b) for a, b in zip(new, states, strict=True)]
    return torch.stack(outputs), states
