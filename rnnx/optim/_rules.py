"""The update rules."""

from __future__ import annotations

import math
from types import SimpleNamespace

from rnnx.backends.ir.expr import Expr, call, where
from rnnx.optim._group import Group
from rnnx.optim._optimizer import Optimizer, Parameters


def _nonzero(group: Group, *names: str) -> dict[str, float]:
    return {name: float(group[name]) for name in names if group[name]}


def _is_infinite(p: Expr) -> Expr:
    """Such a weight forbids a choice, as in a CRF. Decay would make it NaN, and so leaves it alone."""
    return call("eq", call("abs", p), math.inf)


def _gradient(v: SimpleNamespace) -> Expr:
    """The gradient of what is minimised, weight decay included."""
    g: Expr = -v.g if hasattr(v, "maximize") else v.g
    return g + v.weight_decay * where(_is_infinite(v.p), 0, v.p) if hasattr(v, "weight_decay") else g


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum. For each parameter p with a gradient g:

    ```math
    b = momentum b + (1 - dampening) g
    p = p - lr b
    ```

    At the first step, and without momentum, b is g. With `nesterov`, the update uses `g + momentum * b` in place of b.

    Args:
        params: The parameters; or groups of them, each a dict with "params" and any settings of its own.
        lr: The learning rate.
        momentum: The share of b that each step keeps.
        dampening: The share of g that b leaves out.
        weight_decay: This times the parameter is added to its gradient. An infinite weight is left as it is.
        nesterov: Whether to use Nesterov's momentum. It needs a momentum and no dampening.
        maximize: Whether to climb the gradient instead.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        model = nn.GRU(3, 8)
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(rnnx.randn(10, 4, 3))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ```
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError(
                f"nesterov needs a momentum and no dampening; got {group['momentum']} and {group['dampening']}."
            )

    def _buffers(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def _numbers(self, group: Group, step: int) -> dict[str, float]:
        numbers = {"lr": group["lr"], **_nonzero(group, "momentum", "weight_decay", "nesterov", "maximize")}
        return {**numbers, "intake": 1 if step == 1 else 1 - group["dampening"]} if group["momentum"] else numbers

    @staticmethod
    def _update(v: SimpleNamespace) -> None:
        g = _gradient(v)
        if hasattr(v, "momentum"):
            v.momentum_buffer = v.momentum * v.momentum_buffer + v.intake * g
            g = g + v.momentum * v.momentum_buffer if hasattr(v, "nesterov") else v.momentum_buffer
        v.p = v.p - v.lr * g


class RMSprop(Optimizer):
    """Divides the gradient by a running root mean square of it. For each parameter p with a gradient g:

    ```math
    v = alpha v + (1 - alpha) g^2
    b = momentum b + g / (sqrt(v) + eps)
    p = p - lr b
    ```

    Args:
        params: The parameters; or groups of them, each a dict with "params" and any settings of its own.
        lr: The learning rate.
        alpha: The share of v that each step keeps.
        eps: Added to the denominator.
        weight_decay: This times the parameter is added to its gradient. An infinite weight is left as it is.
        momentum: The share of b that each step keeps.
        centered: Whether to subtract the square of g's running mean from v, under the root.
        maximize: Whether to climb the gradient instead.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        model = nn.GRU(3, 8)
        optimizer = optim.RMSprop(model.parameters(), lr=1e-3)
        model(rnnx.randn(10, 4, 3))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ```
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    def _buffers(self, group: Group) -> list[str]:
        return ["square_avg", *["momentum_buffer"] * bool(group["momentum"]), *["grad_avg"] * bool(group["centered"])]

    def _numbers(self, group: Group, step: int) -> dict[str, float]:
        numbers = {"lr": group["lr"], "eps": group["eps"], "alpha": group["alpha"], "intake": 1 - group["alpha"]}
        return numbers | _nonzero(group, "weight_decay", "momentum", "maximize")

    @staticmethod
    def _update(v: SimpleNamespace) -> None:
        g = _gradient(v)
        spread = v.square_avg = v.alpha * v.square_avg + v.intake * g * g
        if hasattr(v, "grad_avg"):
            v.grad_avg = v.grad_avg + v.intake * (g - v.grad_avg)
            spread = spread - v.grad_avg * v.grad_avg
        g = g / (call("sqrt", spread) + v.eps)
        if hasattr(v, "momentum"):
            g = v.momentum_buffer = v.momentum * v.momentum_buffer + g
        v.p = v.p - v.lr * g


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). At step t, for each parameter p with a gradient g:

    ```math
    m = beta_1 m + (1 - beta_1) g
    v = beta_2 v + (1 - beta_2) g^2
    p = p - lr (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + eps)
    ```

    Args:
        params: The parameters; or groups of them, each a dict with "params" and any settings of its own.
        lr: The learning rate.
        betas: (beta1, beta2), the shares of the running means of the gradient and of its square that each step keeps.
        eps: Added to the denominator.
        weight_decay: This times the parameter is added to its gradient. An infinite weight is left as it is.
        amsgrad: Whether to divide by the largest running mean square so far.
        maximize: Whether to climb the gradient instead.
        decoupled_weight_decay: Whether the decay shrinks the weights directly instead, as in `AdamW`.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        model = nn.GRU(3, 8)
        optimizer = optim.Adam(model.parameters(), lr=1e-3)
        model(rnnx.randn(10, 4, 3))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ```
    """

    _uses_step = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _buffers(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]

    def _decay(self, group: Group) -> dict[str, float]:
        if group["decoupled_weight_decay"]:
            return {"shrink": 1 - group["lr"] * group["weight_decay"]}
        return _nonzero(group, "weight_decay")

    def _numbers(self, group: Group, step: int) -> dict[str, float]:
        beta1, beta2 = group["betas"]
        return {
            "rate": group["lr"] / (1 - beta1**step),
            "correction": (1 - beta2**step) ** -0.5,
            "intake1": 1 - beta1,
            "beta2": beta2,
            "intake2": 1 - beta2,
            "eps": group["eps"],
            **self._decay(group),
            **_nonzero(group, "maximize"),
        }

    @staticmethod
    def _update(v: SimpleNamespace) -> None:
        g = _gradient(v)
        v.exp_avg = v.exp_avg + v.intake1 * (g - v.exp_avg)
        spread = v.exp_avg_sq = v.beta2 * v.exp_avg_sq + v.intake2 * g * g
        if hasattr(v, "max_exp_avg_sq"):
            spread = v.max_exp_avg_sq = call("maximum", v.max_exp_avg_sq, spread)
        p = where(_is_infinite(v.p), v.p, v.p * v.shrink) if hasattr(v, "shrink") else v.p
        v.p = p - v.rate * v.exp_avg / (call("sqrt", spread) * v.correction + v.eps)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly (Loshchilov and Hutter, 2019).

    Each step sets `p = p * (1 - lr * weight_decay)`, and then makes `Adam`'s update.

    Args:
        params: The parameters; or groups of them, each a dict with "params" and any settings of its own.
        lr: The learning rate.
        betas: (beta1, beta2), the shares of the running means of the gradient and of its square that each step keeps.
        eps: Added to the denominator.
        weight_decay: The rate of that decay. An infinite weight is left as it is.
        amsgrad: Whether to divide by the largest running mean square so far.
        maximize: Whether to climb the gradient instead.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        model = nn.GRU(3, 8)
        optimizer = optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
        model(rnnx.randn(10, 4, 3))[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ```
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)

    def _restored(self, saved: Group) -> Group:
        """As in PyTorch, AdamW stays AdamW when it takes over from Adam."""
        return Group(Group(super()._restored(saved), decoupled_weight_decay=True))
