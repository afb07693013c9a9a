"""Operations whose backward pass the user writes."""

from __future__ import annotations

from typing import Any

from rnnx._core.autograd import gradient_like, record_many, wants_gradient
from rnnx._core.context import context, no_grad
from rnnx._core.convert import as_tensor
from rnnx._core.tensor import Tensor
from rnnx._ops.padding import without_padded_gradient
from rnnx.backends.array import Array


class FunctionContext:
    """Carries what `forward` keeps for `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


class Function:
    """An operation with a backward pass of your own. Subclass it with two static methods, and call `apply`.

    Neither method records a graph. Their `ctx` carries any attribute from `forward` to `backward`, and has
    `save_for_backward`, `saved_tensors` and `needs_input_grad`, as in PyTorch.

    Example:
        ```python
        import rnnx

        class Reverse(rnnx.Function):
            @staticmethod
            def forward(ctx, x, scale):
                ctx.scale = scale
                return x

            @staticmethod
            def backward(ctx, grad):
                return -ctx.scale * grad, None  # one for each argument of forward

        x = rnnx.ones(2, requires_grad=True)
        Reverse.apply(x, 0.5).sum().backward()
        assert x.grad.tolist() == [-0.5, -0.5]
        ```
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Computes a tensor, or a tuple of them, from the arguments of `apply`. A subclass defines it."""
        raise NotImplementedError("A Function must define a static forward(ctx, *args).")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Maps each output's gradient to a gradient, or None, for each argument. A subclass defines it."""
        raise NotImplementedError("A Function must define a static backward(ctx, *grads).")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Returns `forward(ctx, *args)`, and records `backward` as its backward pass."""
        for argument in args:
            if isinstance(argument, Tensor) and argument._trace is not None:
                return argument._trace.function(cls, args)
        positions = [i for i, argument in enumerate(args) if isinstance(argument, Tensor)]
        inputs = [Tensor._wrap(args[i]._array) for i in positions]  # without their graphs
        ctx = FunctionContext(tuple(isinstance(a, Tensor) and wants_gradient(a) for a in args))
        with no_grad():
            result = cls.forward(ctx, *args)
        like = inputs[0] if inputs else None
        outputs = [as_tensor(value, like)._array for value in (result if isinstance(result, tuple) else (result,))]
        if context.cell is not None and any(ctx.needs_input_grad) and not issubclass(cls, BuiltInFunction):
            context.cell.note_function(cls, ctx, outputs)

        def checked(position: int, source: Tensor, gradient: Any) -> Array | None:
            if gradient is None or not ctx.needs_input_grad[position]:
                return None
            try:
                return source.device.copy(gradient_like(source, gradient))
            except ValueError as error:
                raise ValueError(f"{cls.__name__}.backward, for argument {position}: {error}") from None

        def backward(*grads: Array | None) -> list[Array | None]:
            filled = (g or y.device.full(y.shape, 0, y.dtype) for g, y in zip(grads, outputs, strict=True))
            with no_grad():
                returned = cls.backward(ctx, *map(Tensor._wrap, filled))
            returned = returned if isinstance(returned, (tuple, list)) else (returned,)
            if len(returned) != len(ctx.needs_input_grad):
                raise ValueError(
                    f"{cls.__name__}.backward must return one gradient, or None, for each of forward's "
                    f"{len(ctx.needs_input_grad)} arguments; got {len(returned)}."
                )
            return [
                checked(position, source, returned[position])
                for position, source in zip(positions, inputs, strict=True)
            ]

        results = record_many(outputs, [without_padded_gradient(args[i]) for i in positions], backward)
        return tuple(results) if isinstance(result, tuple) else results[0]


class BuiltInFunction(Function):
    """One of rnnx's own. Its backward is a true gradient, and so is known to be linear in the one that it is given."""
