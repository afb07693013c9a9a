"""What the learning rate schedulers share: their steps, their state, and the checks of their arguments."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from rnnx.backends.runtime import recording
from rnnx.optim._group import Group, rescheduled
from rnnx.optim._optimizer import Optimizer

_UNSAVED = ("optimizer", "_changed_loaded_settings")


class Scheduler:
    """Its attributes, but for those in `_UNSAVED`, are its state, under PyTorch's names."""

    _scales_rates = True  # or else it overwrites them
    _changed_loaded_settings = False  # whether its constructor did

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise TypeError(f"{type(self).__name__} needs an optimiser of rnnx.optim first; got a {kind}.")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    @property
    def last_epoch(self) -> int:
        """The number of steps so far."""
        recording.refuse("it reads a scheduler's number of steps")
        return int(vars(self)["last_epoch"])

    @last_epoch.setter
    def last_epoch(self, count: int) -> None:
        recording.refuse("it sets a scheduler's number of steps")
        vars(self)["last_epoch"] = count

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"], group.loaded = float(rate), None
        self._last_lr = self._rates()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Around a constructor's writes. They start a new schedule, so loading an old one has to take them back."""
        before = [(group, group.loaded, dict(group)) for group in self.optimizer.param_groups]
        yield
        for group, loaded, settings in before:
            group.loaded = loaded
            if loaded is not None and not settings.items() <= group.items():
                self._changed_loaded_settings = True

    def _for_each_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        if not isinstance(value, (list, tuple)):
            return [value] * count
        if len(value) != count:
            raise ValueError(
                f"{type(self).__name__} needs one {name}, or one for each of the {count} parameter groups; "
                f"got {len(value)}."
            )
        return list(value)

    def _check(self, name: str, value: Any, holds: bool, rule: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}'s {name} must be {rule}; got {value!r}.")

    def _count(self, name: str, value: Any) -> int:
        self._check(name, value, isinstance(value, Integral) and int(value) >= 1, "an integer of at least 1")
        return int(value)

    def get_last_lr(self) -> list[float]:
        """Each group's learning rate, as the last step left it."""
        recording.refuse("it reads a scheduler's learning rate")
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which fits in the `extra` of `rnnx.save`."""
        recording.refuse("it reads a scheduler's state")
        state = copy.deepcopy(self._saved())
        rates = self._rates()[: len(self._last_lr)]
        if rates != self._last_lr:  # another scheduler, or the user, has set them since this one's last step
            state["_optimizer_lr"] = rates
        return state

    def _saved(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNSAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, ours or PyTorch's, before or after the optimiser's is loaded."""
        recording.refuse("it loads a scheduler's state")
        names, groups = list(self._saved()), len(self.optimizer.param_groups)
        missing = [name for name in names if name not in state]
        if missing or len(state["_last_lr"]) != groups:
            problem = f"it has no {', '.join(missing)}" if missing else f"it is not for {groups} parameter groups"
            raise ValueError(
                f"The state does not fit this {type(self).__name__}, which is unchanged: {problem}. Make the same kind "
                "of scheduler, over the same groups."
            )
        self._restore({name: copy.deepcopy(state[name]) for name in names})
        self._resume_rates(state.get("_optimizer_lr", state["_last_lr"]))

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _resume_rates(self, saved_rates: Sequence[float]) -> None:
        """A loaded optimiser's rates stand, since they are what all of its schedulers together left."""
        groups = self.optimizer.param_groups
        if all(group.loaded is not None for group in groups):
            for group in groups if self._changed_loaded_settings else ():
                group.update(group.loaded)
        elif not (self.optimizer._state and self._scales_rates):
            own_rates = self._last_lr
            self._set_rates(saved_rates)
            self._last_lr = own_rates


class LRScheduler(Scheduler):
    """A scheduler that counts its steps in `last_epoch`. A subclass gives each group's rate in `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise ValueError(
                    f"With last_epoch={last_epoch}, {type(self).__name__} resumes a schedule, but the optimiser has "
                    "had none. Load the optimiser's state first, or leave last_epoch out."
                )
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch, self._step_count = last_epoch, 0
        with self._starting():
            self._advance()

    def _groups(self) -> list[Group]:
        """The groups, for a schedule that needs each group's first rate."""
        groups, known = self.optimizer.param_groups, len(self.base_lrs)
        if len(groups) != known:
            raise ValueError(
                f"This {type(self).__name__} was made for {known} parameter groups, and its optimiser now has "
                f"{len(groups)}. Make the scheduler after the last add_param_group."
            )
        return groups

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def _advance(self) -> None:
        self.last_epoch += 1
        self._step_count += 1
        self._set_rates(self.get_lr())

    def step(self) -> None:
        """Set the next rates. Call it after the optimiser's step. A captured function may do so too."""
        rescheduled(self._advance)
