"""Learning rate schedulers, with PyTorch's arguments and numbers. Each group of parameters keeps its own rate.

Those that scale the rate which they find can be combined on one optimiser. `LambdaLR` and `OneCycleLR` overwrite it.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from rnnx.backends.runtime import recording
from rnnx.optim._group import Group
from rnnx.optim._optimizer import Optimizer
from rnnx.optim._scheduler import LRScheduler, Scheduler

__all__ = ["CosineAnnealingLR", "ExponentialLR", "LambdaLR", "OneCycleLR", "ReduceLROnPlateau", "StepLR"]

Factor = Callable[[int], float]


class LambdaLR(LRScheduler):
    """Sets the rate to the first rate times `lr_lambda(steps so far)`.

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        lr_lambda: The function, or a list with one for each group.
        last_epoch: -1 starts a schedule. Another number resumes after that step, once the optimiser's state is loaded.

    Example:
        ```python
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        warm_up = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
        warm_up.step()
        assert optimizer.lr == 0.5
        ```
    """

    _scales_rates = False

    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        Scheduler.__init__(self, optimizer)
        self.lr_lambdas = self._for_each_group("lr_lambda", lr_lambda)
        self._check("lr_lambda", lr_lambda, all(map(callable, self.lr_lambdas)), "a function of the number of steps")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates that `step` sets, one for each group. To read the current ones, use `get_last_lr`."""
        groups = zip(self._groups(), self.base_lrs, self.lr_lambdas, strict=True)
        return [first * factor(self.last_epoch) for _, first, factor in groups]

    def _saved(self) -> dict[str, Any]:
        """A function is not saved. An object that is called like one has its attributes saved."""
        held = [None if isinstance(f, types.FunctionType | types.MethodType) else f for f in self.lr_lambdas]
        return super()._saved() | {"lr_lambdas": [getattr(factor, "__dict__", None) for factor in held]}

    def _restore(self, state: dict[str, Any]) -> None:
        for factor, attributes in zip(self.lr_lambdas, state.pop("lr_lambdas"), strict=True):
            if attributes:
                vars(factor).update(attributes)
        super()._restore(state)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps.

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        step_size: The number of steps between changes.
        gamma: The factor.
        last_epoch: -1 starts a schedule. Another number resumes after that step, once the optimiser's state is loaded.

    Example:
        ```python
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        scheduler = optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        for _ in range(5):
            scheduler.step()
        assert optimizer.lr == 0.25
        ```
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._check("gamma", gamma, gamma >= 0, "at least 0")
        self.step_size, self.gamma = self._count("step_size", step_size), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates that `step` sets, one for each group. To read the current ones, use `get_last_lr`."""
        is_due = self.last_epoch and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if is_due else rate for rate in self._rates()]


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step.

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        gamma: The factor.
        last_epoch: -1 starts a schedule. Another number resumes after that step, once the optimiser's state is loaded.

    Example:
        ```python
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9).step()
        assert optimizer.lr == 0.9
        ```
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self._check("gamma", gamma, gamma >= 0, "at least 0")
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates that `step` sets, one for each group. To read the current ones, use `get_last_lr`."""
        return [rate * self.gamma if self._step_count > 1 else rate for rate in self._rates()]


def _falling_cosine(progress: float) -> float:
    """From 1 at 0 to 0 at 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the first rate down to `eta_min` in `T_max` steps. After those it rises again.

    ```math
    lr = eta_min + (lr_first - eta_min) (1 + cos(pi steps / T_max)) / 2
    ```

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        T_max: The number of steps down to the lowest rate.
        eta_min: The lowest rate.
        last_epoch: -1 starts a schedule. Another number resumes after that step, once the optimiser's state is loaded.

    Example:
        ```python
        import math
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2).step()
        assert math.isclose(optimizer.lr, 0.5)
        ```
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:  # noqa: N803
        self._check("T_max", T_max, T_max > 0, "more than 0")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """The rates that `step` sets, one for each group. To read the current ones, use `get_last_lr`."""
        if self._step_count == 1:
            return self._rates()
        before, now = (_falling_cosine(step / self.T_max) for step in (self.last_epoch - 1, self.last_epoch))
        if before:
            return [self.eta_min + (rate - self.eta_min) * now / before for rate in self._rates()]
        # At the bottom there is nothing left to scale.
        pairs = zip(self._groups(), self.base_lrs, strict=True)
        return [group["lr"] + (first - self.eta_min) * now for group, first in pairs]


class OneCycleLR(LRScheduler):
    """Takes the rate up to `max_lr`, and then down to almost nothing (Smith and Topin, 2017).

    Step it after every batch. The momentum, or Adam's first beta, goes the opposite way.

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        max_lr: The highest rate, or a list with one for each group.
        total_steps: The number of batches in the whole run.
        epochs: Without `total_steps`, that is this times `steps_per_epoch`.
        steps_per_epoch: The number of batches in an epoch.
        pct_start: The share of the steps in which the rate rises.
        anneal_strategy: The curve of each phase, "cos" or "linear".
        cycle_momentum: Whether the momentum changes too.
        base_momentum: The momentum at the highest rate, or a list of them.
        max_momentum: The momentum at the start and at the end, or a list of them.
        div_factor: The first rate is `max_lr / div_factor`.
        final_div_factor: The last rate is the first over this.
        three_phase: Whether the rate falls back to the first as fast as it rose, and only then to the last.
        last_epoch: -1 starts a schedule. Another number resumes after that step, once the optimiser's state is loaded.

    Example:
        ```python
        import math
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=100)
        for _ in range(29):
            scheduler.step()
        assert math.isclose(optimizer.lr, 0.1)
        ```
    """

    _scales_rates = False

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        Scheduler.__init__(self, optimizer)
        if total_steps is None and epochs is None:
            raise ValueError("OneCycleLR needs total_steps, or else epochs and steps_per_epoch; got neither.")
        if total_steps is None:
            total_steps = self._count("epochs", epochs) * self._count("steps_per_epoch", steps_per_epoch)
        self._check("pct_start", pct_start, 0 <= pct_start <= 1, "from 0 to 1")
        self._check("anneal_strategy", anneal_strategy, anneal_strategy in ("cos", "linear"), "'cos' or 'linear'")
        for name, factor in {"div_factor": div_factor, "final_div_factor": final_div_factor}.items():
            self._check(name, factor, factor > 0, "more than 0")
        self.total_steps, self.cycle_momentum = self._count("total_steps", total_steps), cycle_momentum
        self._anneal_func_type = anneal_strategy

        peak, last = pct_start * total_steps - 1, total_steps - 1
        start, top = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
        self._schedule_phases = [_phase(start, top, peak), *[_phase(top, start, 2 * peak)] * three_phase]
        self._schedule_phases.append(_phase(start if three_phase else top, ("min_lr", "max_momentum"), last))

        momenta = {"base_momentum": base_momentum, "max_momentum": max_momentum} if cycle_momentum else {}
        bounds = {name: self._for_each_group(name, value) for name, value in {"max_lr": max_lr, **momenta}.items()}
        for name, values in bounds.items():
            self._check(name, values, all(value >= 0 for value in values), "at least 0")
            if name in momenta and "betas" in optimizer.param_groups[0]:
                self._check(name, values, max(values) < 1, "less than 1, as Adam's first beta")
        with self._starting():
            for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
                group.update({name: values[number] for name, values in bounds.items()})
                group["initial_lr"] = group["max_lr"] / div_factor
                group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def _annealed(self, group: Group, what: str) -> float:
        """The "lr" or the "momentum" at this step."""
        if ("max_lr" if what == "lr" else "max_momentum") not in group:
            raise ValueError(
                "OneCycleLR keeps its bounds in the optimiser's groups, which were loaded from a run without them. "
                "Load the optimiser's state first, and then make the scheduler, without last_epoch."
            )
        first = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            first = phase["end_step"]
        span = phase["end_step"] - first
        progress = (self.last_epoch - first) / span if span else 1.0
        left = _falling_cosine(progress) if self._anneal_func_type == "cos" else 1 - progress
        start, end = group[phase[f"start_{what}"]], group[phase[f"end_{what}"]]
        return float(end + (start - end) * left)

    def get_lr(self) -> list[float]:
        """The rates that `step` sets, one for each group. To read the current ones, use `get_last_lr`."""
        return [self._annealed(group, "lr") for group in self._groups()]

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._annealed(group, "momentum")
            group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})

    def step(self) -> None:
        """Sets the next rates and momenta. Call it after the optimiser's step, at most `total_steps` times."""
        with recording.unrecorded():
            is_over = self.last_epoch >= self.total_steps
        if is_over:
            raise ValueError(
                f"This OneCycleLR has taken all of its {self.total_steps} steps. Give it the number of batches in the "
                "whole run as total_steps."
            )
        if recording.active.recorder is not None:
            recording.active.recorder.guards.append(lambda: self.last_epoch < self.total_steps)
            if any(0 in (g.get("base_momentum"), g.get("max_momentum")) for g in self.optimizer.param_groups):
                recording.refuse("its scheduler turns the momentum off and on")
        super().step()


def _phase(start: tuple[str, str], end: tuple[str, str], end_step: float) -> dict[str, Any]:
    """Either end names a group's rate and its momentum."""
    rates, momenta = {"start_lr": start[0], "end_lr": end[0]}, {"start_momentum": start[1], "end_momentum": end[1]}
    return {"end_step": end_step, **rates, **momenta}


class ReduceLROnPlateau(Scheduler):
    """Multiplies the rate by `factor` once more than `patience` scores in a row have not been the best so far.

    Args:
        optimizer: An optimiser of `rnnx.optim`.
        mode: "min" if lower scores are better, or "max".
        factor: The factor, which is less than 1.
        patience: How many scores in a row may fail to be the best.
        threshold: The margin by which a score must beat the best.
        threshold_mode: "rel" if that margin is a share of the best score, or "abs".
        cooldown: How many scores after a reduction do not count as failures.
        min_lr: The lowest rate, or a list with one for each group.
        eps: A reduction of no more than this is not made.

    Example:
        ```python
        from rnnx import nn, optim

        optimizer = optim.SGD(nn.Linear(3, 8).parameters(), lr=1.0)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        for validation_loss in [2.0, 2.1, 2.2]:
            scheduler.step(validation_loss)
        assert optimizer.lr == 0.5
        ```
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        self._check("mode", mode, mode in ("min", "max"), "'min' or 'max'")
        self._check("threshold_mode", threshold_mode, threshold_mode in ("rel", "abs"), "'rel' or 'abs'")
        self._check("factor", factor, factor < 1, "less than 1")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience, self.cooldown, self.eps = factor, patience, cooldown, eps
        self.min_lrs = self._for_each_group("min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, (list, tuple)) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _is_best(self, score: float) -> bool:
        better = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + better) if self.threshold_mode == "rel" else self.best + better
        return score < bar if self.mode == "min" else score > bar

    def _reduced(self) -> list[float]:
        if self.default_min_lr is not None:
            self.min_lrs = self._for_each_group("min_lr", self.default_min_lr)
        floors, rates = self._for_each_group("min_lr", self.min_lrs), self._rates()
        lowered = [max(rate * self.factor, floor) for rate, floor in zip(rates, floors, strict=True)]
        return [new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)]

    def step(self, metrics: SupportsFloat) -> None:
        """Take a score, such as the validation loss: a number, or a tensor of one."""
        recording.refuse("it gives a score to a scheduler")
        score = float(metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_best(score):
            self.best, self.num_bad_epochs = score, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            self._set_rates(self._reduced())
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._rates()
