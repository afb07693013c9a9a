"""Operands in a borrowed storage that is too large for a kernel's 32-bit offsets."""

from __future__ import annotations

from rnnx.backends.array import Array
from rnnx.backends.codegen.launch import MAX_ELEMENTS, ceil_div
from rnnx.backends.device import Device
from rnnx.backends.ir.expr import program

_SPLIT_ELEMENTS = 1 << 24  # of an operand that are copied at once: a bound on memory
_ADD = program(lambda a, b: a + b)


def _distinct(x: Array) -> Array:
    """Without the repeats of a broadcast."""
    shape = tuple(size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides, strict=True))
    return x.view(shape, x.strides)


def indexable(x: Array) -> Array:
    """x, or a copy of it if its storage is too large."""
    if x.storage.size <= MAX_ELEMENTS:
        return x
    device: Device = x.device
    return device.copy(_distinct(x)).broadcast(x.shape)


def matmul(device: Device, a: Array, b: Array, bias: Array | None) -> Array:
    """`Device.matmul`, on copies. An operand that is itself too large to copy is split along its longest axis."""
    larger, labels = max((_distinct(a), "bmk"), (_distinct(b), "bkn"), key=lambda operand: operand[0].size)
    if larger.size <= MAX_ELEMENTS:
        return device.matmul(indexable(a), indexable(b), bias and indexable(bias))
    length, label = max(zip(larger.shape, labels, strict=True))
    step = ceil_div(length, ceil_div(larger.size, _SPLIT_ELEMENTS))

    def part(x: Array, axes: str, start: int) -> Array:
        return x.narrow(axes.index(label), start, min(step, length - start)) if label in axes else x

    out = device.empty((*a.shape[:2], b.shape[2]), a.dtype)
    for start in range(0, length, step):
        adds = label == "k" and start > 0
        own_bias = None if adds or bias is None else part(bias, "n", start)
        result = device.matmul(part(a, "bmk", start), part(b, "bkn", start), own_bias)
        if adds:
            device.map(_ADD, [out, result], [out], out.dtype)
        else:
            device.assign(part(out, "bmn", start), result)
    return out
