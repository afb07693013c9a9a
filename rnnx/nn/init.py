"""Initial weights, with PyTorch's arguments and distributions.

Each function writes into a tensor, or into a view such as `weight[:hidden]`, and returns it.
"""

from __future__ import annotations

import math

import numpy as np

from rnnx._core import Tensor, random
from rnnx._core.tensor import Own
from rnnx.backends.errors import DTypeError

__all__ = ["constant_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_", "uniform_", "xavier_uniform_", "zeros_"]

_LINEAR = ("linear", "conv1d", "conv2d", "conv3d", "sigmoid")
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _checked(what: str, tensor: Own, axes: int = 0) -> Own:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} writes into an rnnx tensor, such as layer.weight; got {type(tensor).__name__}.")
    if tensor.ndim < axes:
        raise ValueError(
            f"{what} needs a weight of at least {axes} axes; got shape {tensor.shape}. Leave out the biases."
        )
    if axes and tensor.dtype.kind != "f":
        raise DTypeError(f"{what} needs floats; got {tensor.dtype}.")
    return tensor


def _fans(what: str, weight: Tensor) -> dict[str, int]:
    """How many inputs reach an output, and how many outputs an input reaches."""
    outputs, inputs, *kernel = _checked(what, weight, 2).shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _with_variance(tensor: Own, gain: float, fan: float) -> Own:
    bound = abs(gain) * math.sqrt(3 / fan) if fan else 0
    return uniform_(tensor, -bound, bound)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through a nonlinearity. `param` is a leaky_relu's slope."""
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    if nonlinearity not in gains:
        raise ValueError(f"The nonlinearity must be one of {', '.join(gains)}; got {nonlinearity!r}.")
    return gains[nonlinearity]


def uniform_(tensor: Own, a: float = 0.0, b: float = 1.0) -> Own:
    """Fills a tensor with numbers that are uniform between a and b, and returns it.

    Args:
        tensor: The tensor to write into, or a view of one.
        a: The lower bound.
        b: The upper bound.

    Example:
        ```python
        from rnnx import nn

        nn.init.uniform_(nn.Embedding(100, 8).weight, -0.1, 0.1)
        ```
    """
    return _checked("uniform_", tensor).uniform_(a, b)


def normal_(tensor: Own, mean: float = 0.0, std: float = 1.0) -> Own:
    """Fills a tensor with normal numbers, and returns it.

    Args:
        tensor: The tensor to write into, or a view of one.
        mean: Their mean.
        std: Their standard deviation.

    Example:
        ```python
        from rnnx import nn

        nn.init.normal_(nn.Linear(3, 8).weight, std=0.02)
        ```
    """
    return _checked("normal_", tensor).normal_(mean, std)


def constant_(tensor: Own, val: float) -> Own:
    """Fills a tensor with one value, and returns it.

    Args:
        tensor: The tensor to write into, or a view of one.
        val: The value.

    Example:
        ```python
        from rnnx import nn

        lstm = nn.LSTM(3, 8)
        nn.init.constant_(lstm.bias_hh_l0[8:16], 1.0)  # the forget gate's
        assert lstm.bias_hh_l0[8].item() == 1.0
        ```
    """
    return _checked("constant_", tensor).fill_(val)


def zeros_(tensor: Own) -> Own:
    """Fills a tensor with zeros, and returns it.

    Args:
        tensor: The tensor to write into, or a view of one.

    Example:
        ```python
        from rnnx import nn

        assert nn.init.zeros_(nn.Linear(3, 2).bias).tolist() == [0.0, 0.0]
        ```
    """
    return _checked("zeros_", tensor).fill_(0)


def ones_(tensor: Own) -> Own:
    """Fills a tensor with ones, and returns it.

    Args:
        tensor: The tensor to write into, or a view of one.

    Example:
        ```python
        from rnnx import nn

        assert nn.init.ones_(nn.Linear(3, 2).bias).tolist() == [1.0, 1.0]
        ```
    """
    return _checked("ones_", tensor).fill_(1)


def xavier_uniform_(tensor: Own, gain: float = 1.0) -> Own:
    """Fills a weight uniformly within `gain * sqrt(6 / (fan_in + fan_out))`, and returns it (Glorot and Bengio, 2010).

    Args:
        tensor: A weight of shape (outputs, inputs, ...), or a view of one.
        gain: A factor for the bound.

    Example:
        ```python
        from rnnx import nn

        assert nn.init.xavier_uniform_(nn.Linear(16, 8).weight).abs().max() <= 0.5
        ```
    """
    return _with_variance(tensor, gain, sum(_fans("xavier_uniform_", tensor).values()) / 2)


def kaiming_uniform_(tensor: Own, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Own:
    """Fills a weight uniformly within `gain * sqrt(3 / fan)`, and returns it (He et al., 2015).

    Args:
        tensor: A weight of shape (outputs, inputs, ...), or a view of one.
        a: The negative slope, if the nonlinearity is "leaky_relu".
        mode: Which fan counts, "fan_in" or "fan_out".
        nonlinearity: The one that follows the layer, such as "relu" or "tanh". It gives the gain.

    Example:
        ```python
        from rnnx import nn

        assert nn.init.kaiming_uniform_(nn.Linear(24, 8).weight, nonlinearity="relu").abs().max() <= 0.5
        ```
    """
    fans = _fans("kaiming_uniform_", tensor)
    if mode not in fans:
        raise ValueError(f"kaiming_uniform_'s mode must be 'fan_in' or 'fan_out'; got {mode!r}.")
    return _with_variance(tensor, calculate_gain(nonlinearity, a), fans[mode])


def orthogonal_(tensor: Own, gain: float = 1) -> Own:
    """Fills a weight with orthonormal rows or columns, whichever are fewer, and returns it.

    Args:
        tensor: A weight of at least two axes, or a view of one. Further axes count as columns.
        gain: A factor for the result.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        weight = nn.init.orthogonal_(nn.RNN(3, 8).weight_hh_l0)
        assert rnnx.allclose(weight @ weight.T, rnnx.eye(8), atol=1e-5)
        ```
    """
    rows, *rest = _checked("orthogonal_", tensor, 2).shape
    columns = math.prod(rest)
    q, r = np.linalg.qr(random.generator().standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # without which some matrices would be likelier than others
    return tensor.copy_(gain * (q if rows >= columns else q.T).reshape(tensor.shape))
