"""How a call's data become the arguments of a command buffer."""

from __future__ import annotations

from collections.abc import Sequence

from rnnx._core import Tensor
from rnnx._jit.inputs import Input
from rnnx.backends.array import Array, dense_strides
from rnnx.backends.symbolic.source import Writer


def _whole(array: Array) -> Array:
    whole: Array = array.device.whole(array)
    return whole


class Arguments:
    """All the data that do not stay in place. A tensor is given as a dense buffer, and a NumPy array as it is."""

    def __init__(self, items: Sequence[Input]) -> None:
        # By their indices among the data.
        self.is_transposed = {index: item.is_transposed for index, item in enumerate(items) if item.storage is not None}
        self._tensors = {index for index in self.is_transposed if isinstance(items[index].original, Tensor)}
        self.from_host = [number for number, index in enumerate(self.is_transposed) if index not in self._tensors]

    def write(self, writer: Writer) -> tuple[list[str], dict[int, str]]:
        """Adds the lines that take them from `data`. Returns their expressions, and the tensors' dense arrays."""
        arguments, arrays = [], {}
        for index, is_transposed in self.is_transposed.items():
            if index not in self._tensors:
                arguments.append(writer.variable(f"data[{index}]"))
                continue
            x = arrays[index] = writer.variable(f"data[{index}]._array{'.mT' * is_transposed}")
            is_strided = f"{x}.offset or {x}.strides != {writer.constant(dense_strides)}({x}.shape)"
            writer.add(f"if {is_strided}: {x} = {writer.constant(_whole)}({x})")
            arguments.append(f"{x}.storage.data")
        return arguments, arrays
