"""The C of the kernel that finishes what the loop has exported. See kernels_cl/gpu/resident_finish.cl."""

from __future__ import annotations

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.resident.dataflow import Constant, Dataflow, Pointwise, Reduction, Value, Write, axes_of
from rnnx.backends.codegen.gpu.resident.emitter import block, slot_parameters
from rnnx.backends.codegen.gpu.resident.layout import Layout
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.ir.loop import Loop


class FinishEmitter:
    """Its `text` is the kernel for the deferred writes, which have `width` elements in each row of a step."""

    def __init__(self, loop: Loop, dtype: DType, flow: Dataflow, layout: Layout) -> None:
        self._loop, self._dtype, self._flow, self._layout = loop, dtype, flow, layout
        self.width, lines = 0, []
        for write in layout.split.deferred:
            start, self.width = self.width, self.width + flow.size(axes_of(write.ref))
            body = [*self._indices(write, start), *self._finish(write)]
            lines += block(f"if ({start} <= element && element < {self.width})", body)
        self.text = source.fill("gpu/resident_finish", parameters=",\n".join(slot_parameters(loop)), writes=lines)

    def _indices(self, write: Write, start: int) -> list[str]:
        """The element's index along each axis, and where the loop held it."""
        lines, axes = [], axes_of(write.ref)
        for n in sorted(axes):
            axis, stride = self._layout.axes[n], self._flow.size(other for other in axes if other > n)
            lines.append(f"const int i{n} = (element - {start}) / {stride} % {axis.size};")
            lines.append(f"LOCATE({n}, {axis.run}, {axis.lanes}, {axis.parts});")
        return lines

    def _finish(self, write: Write) -> list[str]:
        ref, exports, lines = write.ref, self._layout.exports, []
        names: dict[Value, str] = {}
        for value in walk([write.value], stop=exports.values.__contains__):
            name = names[value] = f"v{len(names)}"
            if value in exports.values:
                first = f"{exports.first_tile(value)} + {exports.within_tile(value)}"
                lines.append(f"real {name} = exported[{first}];")
                if isinstance(value, Reduction):
                    parts, size = exports.parts(value), exports.tile(value)
                    lines.append(f"COMBINE_PARTS(rx_{value.function}, {name}, {first}, {parts}, {size});")
            elif isinstance(value, Constant):
                names[value] = source.literal(value.source.value, self._dtype)
            elif isinstance(value, Pointwise):
                operands = [names[operand] for operand in value.operands]
                lines.append(f"const real {name} = {FUNCTIONS[value.function].source.format(*operands)};")
        row = f"(first_{ref.at.name.lower()} + position)"
        offset = "".join(f" + i{n} * {stride}" for n, stride in enumerate(ref.strides) if stride)
        element = f"{row} * {self._loop.widths[ref.slot]} + {ref.column}{offset}"
        return [*lines, f"slot{ref.slot}[{element}] = {names[write.value]};"]
