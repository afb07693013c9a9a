"""What the optimisers share: parameter groups, state, and an update that is one pointwise kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from rnnx._core import Tensor, compute
from rnnx._core.convert import host_array
from rnnx._core.creation import tensor, zeros
from rnnx.backends.expr import Program, arg
from rnnx.backends.protocol import Job

Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group]


@functools.cache
def _program(update: Callable[[SimpleNamespace], None], names: tuple[str, ...], written: int) -> Program:
    values = SimpleNamespace(**{name: arg(i) for i, name in enumerate(names)})
    update(values)
    return tuple(getattr(values, name) for name in names[:written])


class Optimizer:
    """A subclass names its buffers and the numbers of a step, and writes its update as a pointwise formula."""

    def __init__(self, params: Parameters, **defaults: Any) -> None:
        self._defaults = defaults
        self.param_groups: list[Group] = []
        self._state: dict[Tensor, dict[str, Any]] = {}  # "step" and the buffers
        entries: list[Any] = [] if isinstance(params, Tensor) else list(params)
        if not entries:
            raise ValueError(
                f"{type(self).__name__} needs a list of parameters, or of groups, such as model.parameters(); got "
                f"{'a single tensor' if isinstance(params, Tensor) else 'none'}."
            )
        for group in entries if isinstance(entries[0], Mapping) else [{"params": entries}]:
            self.add_param_group(group)

    def _buffers(self, group: Group) -> list[str]:
        raise NotImplementedError

    def _numbers(self, group: Group, step: int) -> dict[str, float]:
        """Passed at run time, so that a new learning rate builds nothing. One that is left out turns its term off."""
        raise NotImplementedError

    @staticmethod
    def _update(v: SimpleNamespace) -> None:
        """Sets `v.p` and the buffers to their new values. `v` also has `g` and the numbers."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in self._defaults:
            values = group[name] if name == "betas" else [group[name]]
            if name == "betas" and not (np.shape(values) == (2,) and all(0 <= beta < 1 for beta in values)):
                raise ValueError(f"{type(self).__name__}'s betas must be two numbers in [0, 1); got {values!r}.")
            if not all(isinstance(value, (Real, np.bool_)) and float(value) >= 0 for value in values):
                raise ValueError(f"{type(self).__name__}'s {name} must be a number of at least 0; got {group[name]!r}.")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add `{"params": ..., "lr": ...}`. Settings that it leaves out are the optimiser's own."""
        if "params" not in group:
            raise ValueError(f"A parameter group needs the key 'params'; got the keys {list(group)}.")
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for parameter in params:
            if not isinstance(parameter, Tensor) or parameter._origin is not None:
                found = "a computed tensor" if isinstance(parameter, Tensor) else type(parameter).__name__
                raise TypeError(f"An optimiser updates parameters, such as model.parameters(); got {found}.")
        if not set(params).isdisjoint(self._parameters()):
            raise ValueError("A parameter may be in only one group, but one is in two. Is it tied?")
        complete = {**self._defaults, **group, "params": list(dict.fromkeys(params))}
        self._check(complete)
        self.param_groups.append(complete)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self._check({**self.param_groups[0], "lr": value})
        for group in self.param_groups:
            group["lr"] = value

    def zero_grad(self) -> None:
        """Set every gradient to None."""
        for parameter in self._parameters():
            parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        jobs: dict[Program, list[Job]] = {}
        for group in self.param_groups:
            names, by_step = self._buffers(group), {}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._state.setdefault(parameter, {"step": 0})
                state["step"] += 1
                device, dtype = parameter.device, parameter.dtype
                for name in names:
                    if name not in state:
                        state[name] = zeros(parameter.shape, dtype=dtype, device=device)
                    elif state[name].device is not device or state[name].dtype != dtype:  # the model has moved
                        state[name] = state[name].to(device, dtype)
                written = [parameter._array, *(state[name]._array for name in names)]
                if state["step"] not in by_step:
                    numbers = self._numbers(group, state["step"])
                    program = _program(self._update, ("p", *names, "g", *numbers), len(written))
                    by_step[state["step"]] = jobs.setdefault(program, []), numbers.values()
                own, values = by_step[state["step"]]
                own.append(([*written, parameter.grad._array, *values], written))
        for program, own in jobs.items():
            compute.update_many(program, own)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout, with NumPy copies: parameters go by their number."""
        numbers = {parameter: i for i, parameter in enumerate(self._parameters())}
        state = {
            numbers[parameter]: {name: v.numpy() if isinstance(v, Tensor) else v for name, v in own.items()}
            for parameter, own in self._state.items()
            if parameter in numbers
        }
        groups = [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def _checked_state(self, saved: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
        def refuse(problem: str) -> ValueError:
            return ValueError(
                f"The optimiser's state does not fit this {type(self).__name__}, which is unchanged: {problem}. "
                "Make the same kind of optimiser, over the same parameters."
            )

        if not {"state", "param_groups"} <= saved.keys():
            raise refuse(f"it has the keys {list(saved)}, not state and param_groups")
        sizes, expected = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], self.param_groups))
        if sizes != expected:
            raise refuse(f"its groups have {sizes} parameters, not {expected}")
        groups: list[Group] = []
        state: dict[Tensor, dict[str, Any]] = {}
        for theirs, own in zip(saved["param_groups"], self.param_groups, strict=True):
            if missing := [name for name in self._defaults if name not in theirs]:
                raise refuse(f"it has no setting for {', '.join(missing)}")
            groups.append({**theirs, "params": own["params"]})
            if "betas" in theirs:
                groups[-1]["betas"] = tuple(theirs["betas"])
            self._check(groups[-1])
            for number, parameter in zip(theirs["params"], own["params"], strict=True):
                if number not in saved["state"]:
                    continue
                values = {name: host_array(value) for name, value in saved["state"][number].items()}
                state[parameter] = {"step": int(values.pop("step", 1))}
                for name, value in values.items():
                    if value.shape != parameter.shape:
                        raise refuse(f"{name} of parameter {number} has shape {value.shape}, not {parameter.shape}")
                    state[parameter][name] = tensor(value, parameter.dtype, parameter.device)
        return groups, state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the settings and the buffers, all or nothing."""
        self.param_groups, self._state = self._checked_state(state)
