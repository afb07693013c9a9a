"""What the optimisers share: parameter groups, state, and an update that is one pointwise kernel."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core import Tensor, compute
from rnnx._core.context import side_effect, watcher
from rnnx._core.convert import host_array
from rnnx._jit.auto_replay import AutoReplayer
from rnnx._ops.creation import tensor, zeros
from rnnx.backends.array import Array, DType
from rnnx.backends.device import Device, Job
from rnnx.backends.ir.expr import Program, arg
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.interrupts import uninterrupted
from rnnx.backends.thresholds import host as thresholds
from rnnx.optim._group import Group

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]

_OFF_IF_ABSENT = ("maximize", "decoupled_weight_decay")  # older states, PyTorch's and ours, do not have them
# What a group's key may have been meant as: any optimiser's settings, also as Keras spells them.
_SETTINGS = [
    "alpha", "amsgrad", "beta_1", "beta_2", "betas", "centered", "dampening", "decoupled_weight_decay", "eps",
    "epsilon", "learning_rate", "lr", "maximize", "momentum", "nesterov", "rho", "weight_decay",
]  # fmt: skip


@functools.cache
def _program(update: Callable[[SimpleNamespace], None], names: tuple[str, ...], written: int) -> Program:
    values = SimpleNamespace(**{name: arg(i) for i, name in enumerate(names)})
    update(values)
    return tuple(getattr(values, name) for name in names[:written])


def _plain(setting: Any) -> Any:
    """PyTorch may keep a rate, or each beta, in a tensor."""
    return setting.item() if hasattr(setting, "detach") and setting.shape in ((), (1,)) else setting


class Optimizer:
    """A subclass names its buffers and the numbers of a step, and writes its update as a pointwise formula."""

    _uses_step = False  # whether a state is incomplete without its count of steps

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
        recording.refuse("it adds a group to an optimiser")
        if "params" not in group:
            raise ValueError(f"A parameter group needs the key 'params'; got the keys {list(group)}.")
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for parameter in params:
            if not isinstance(parameter, Tensor) or parameter._origin is not None:
                found = "a computed tensor" if isinstance(parameter, Tensor) else type(parameter).__name__
                raise TypeError(f"An optimiser updates parameters, such as model.parameters(); got {found}.")
        if not set(params).isdisjoint(self._parameters()):
            raise ValueError("A parameter may be in only one group, but one is in two. Is it tied?")
        complete = Group({**self._defaults, **group, "params": list(dict.fromkeys(params))})
        self._check(complete)
        self._warn_of_idle_settings(group)
        self.param_groups.append(complete)

    def _warn_of_idle_settings(self, group: Mapping[str, Any]) -> None:
        """A group may carry keys of the user's own, but one that looks like a setting is likely a slip."""
        for key in group:
            if key not in self._defaults and difflib.get_close_matches(str(key).lower(), _SETTINGS, cutoff=0.85):
                warnings.warn(
                    f"{type(self).__name__} ignores a group's {key!r}. Its settings are {', '.join(self._defaults)}.",
                    stacklevel=3,
                )

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self._check(Group(self.param_groups[0], lr=value))
        rates = [float(group["lr"]) for group in self.param_groups]
        if len(set(rates)) > 1:
            warnings.warn(
                f"The groups' learning rates differed, {rates}, and setting lr makes them all {value}. To keep them "
                "apart, set group['lr'] for each group in param_groups.",
                stacklevel=2,
            )
        for group in self.param_groups:
            group["lr"] = value

    def _outline(self) -> list[Any]:
        """All that decides which kernels a step launches, and on what. The settings' values are only their data."""
        outline: list[Any] = [id(self._state)]
        for group in self.param_groups:
            outline += [
                id(group),
                *map(id, dict.get(group, "params", ())),  # a Group's own get would tie a recording to the values
                *[bool(dict.get(group, name)) for name in self._defaults],
            ]
        return outline

    def _note_outline(self) -> None:
        if recording.active.recorder is not None:
            outline = self._outline()
            held = self._state, [*self.param_groups], self._parameters()  # so that no other object takes their ids
            recording.active.recorder.guards.append(lambda: bool(held) and self._outline() == outline)

    def zero_grad(self) -> None:
        """Set every gradient to None."""
        self._note_outline()
        for parameter in self._parameters():
            parameter.grad = None

    def _state_of(self, parameter: Tensor, names: list[str]) -> dict[str, Any]:
        """A parameter's state. It is made at the first step, and moved if the model has moved since."""
        state, device, dtype = self._state.setdefault(parameter, {"step": 0}), parameter.device, parameter.dtype
        if names and names[0] not in state:  # SGD's momentum may be turned on late, and starts then
            state["step"] = 0
        for name in names:
            if name not in state:
                state[name] = zeros(parameter.shape, dtype=dtype, device=device)
            elif state[name].device is not device or state[name].dtype != dtype:
                state[name] = state[name].to(device, dtype)
        return state

    def _advance(self, group: Group, states: list[dict[str, Any]], device: Device, dtype: DType) -> dict[str, Array]:
        """Counts a step for parameters that have had equally many, and gives its numbers on their device."""
        names: list[str] = []

        def numbers() -> NDArray[Any]:
            for state in states:
                state["step"] += 1
            named = self._numbers(group, states[0]["step"])
            names[:] = named
            return np.array(list(named.values()), dtype)

        values = recording.upload_each_replay(device, numbers)
        if recording.active.recorder is not None:
            recording.active.recorder.guards.append(lambda: len({state["step"] for state in states}) == 1)
        return {name: values.view((), (), index) for index, name in enumerate(names)}

    def _step_group(self, group: Group) -> None:
        learning = [(p, p.grad) for p in group["params"] if p.grad is not None]
        alike: dict[tuple[int, Device, DType], list[tuple[Tensor, Any, dict[str, Any]]]] = {}
        with recording.unrecorded():
            names = self._buffers(group)
            for parameter, gradient in learning:
                state = self._state_of(parameter, names)
                key = state["step"], parameter.device, parameter.dtype
                alike.setdefault(key, []).append((parameter, gradient, state))
        if watching := watcher():
            watching.note_operation([parameter for parameter, _ in learning], [])
        for (_, device, dtype), updated in alike.items():
            numbers = self._advance(group, [state for _, _, state in updated], device, dtype)
            jobs: list[Job] = []
            for parameter, gradient, state in updated:
                written = [parameter._array, *(state[name]._array for name in names)]
                jobs.append(([*written, gradient._array, *numbers.values()], written))
            compute.update_many(_program(self._update, ("p", *names, "g", *numbers), 1 + len(names)), jobs)

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        side_effect("it takes an optimiser's step")
        if sum(parameter._array.size for parameter in self._parameters()) > thresholds.AUTO_REPLAY_MAX_ELEMENTS:
            self._step()
        else:
            self._replayer.call(None, self._step, ())

    @functools.cached_property
    def _replayer(self) -> AutoReplayer:
        """An attribute, since its recordings hold the optimiser."""
        return AutoReplayer()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_replayer"}

    def _step(self) -> None:
        self._note_outline()
        uninterrupted(self._step_groups)

    def _step_groups(self) -> None:
        for group in self.param_groups:
            self._step_group(group)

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

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(
            f"The optimiser's state does not fit this {type(self).__name__}, which is unchanged: {problem}. "
            "Make the same kind of optimiser, over the same parameters."
        )

    def _restored(self, saved: Group) -> Group:
        """The settings of a saved group."""
        settings = Group({name: False for name in _OFF_IF_ABSENT if name in self._defaults})
        settings.update({name: _plain(value) for name, value in saved.items()})
        if missing := [name for name in self._defaults if name not in settings]:
            raise self._misfit(f"it has no setting for {', '.join(missing)}")
        if isinstance(settings.get("betas"), (list, tuple)):
            settings["betas"] = tuple(map(_plain, settings["betas"]))
        # A linear schedule's last step, which no update follows, takes the rate below 0.
        is_scheduled = "initial_lr" in settings and isinstance(settings["lr"], Real)
        self._check(Group(settings, lr=abs(settings["lr"])) if is_scheduled else settings)
        return settings

    def _restored_buffers(self, saved: Mapping[str, Any], parameter: Tensor, number: int) -> dict[str, Any]:
        values = {name: host_array(value) for name, value in saved.items() if value is not None}
        possible = ["step", *self._buffers(Group(dict.fromkeys(self._defaults, True)))]
        required = ["step"] * self._uses_step + self._buffers(Group(dict.fromkeys(self._defaults, False)))
        if unknown := [name for name in values if name not in possible]:
            raise self._misfit(f"parameter {number} has {', '.join(unknown)}, which would be ignored")
        if missing := [name for name in required if name not in values]:
            raise self._misfit(f"parameter {number} has no {', '.join(missing)}")
        step = values.pop("step", np.ones(()))
        if step.size != 1 or not 0 <= step.item() < np.inf:
            raise self._misfit(f"the step of parameter {number} is {step}, not a count")
        state: dict[str, Any] = {"step": int(step.item())}
        for name, value in values.items():
            if value.shape != parameter.shape:
                raise self._misfit(f"{name} of parameter {number} has shape {value.shape}, not {parameter.shape}")
            state[name] = tensor(value, parameter.dtype, parameter.device)
        return state

    def _checked_state(self, saved: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
        if not {"state", "param_groups"} <= saved.keys():
            raise self._misfit(f"it has the keys {list(saved)}, not state and param_groups")
        sizes, expected = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], self.param_groups))
        if sizes != expected:
            raise self._misfit(f"its groups have {sizes} parameters, not {expected}")
        groups = [
            Group(self._restored(theirs), params=own["params"])
            for theirs, own in zip(saved["param_groups"], self.param_groups, strict=True)
        ]
        for group in groups:
            group.loaded = dict(group)
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = dict(zip(numbers, self._parameters(), strict=True))
        state = {}
        for number, buffers in saved["state"].items():
            if number not in parameters:
                raise self._misfit(f"it has a state for {number!r}, which is not a number in any group's params")
            if buffers:
                state[parameters[number]] = self._restored_buffers(buffers, parameters[number], number)
        return groups, state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the settings and the buffers from a `state_dict`, rnnx's or PyTorch's, all or nothing."""
        recording.refuse("it loads an optimiser's state")
        self.param_groups, self._state = self._checked_state(state)
