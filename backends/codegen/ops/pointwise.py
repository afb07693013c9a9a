"""Fills in kernels_cl/ops/map.cl and ops/map_many.cl for one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rnnx.backends.array import BOOL, DType
from rnnx.backends.codegen.source import C_TYPES, fill, statements
from rnnx.backends.ir.expr import Program

# Arrays of fewer axes are padded to this many, so that nearly all shapes share one build.
MIN_RANK = 3
SETS = 4  # of arrays in one launch of ops/map_many.cl

# An input of ops/map_many.cl: a number, one in memory, one element of each set's own, or a dense array.
Kind = Literal["number", "shared", "broadcast", "dense"]


def map_source(
    program: Program, inputs: Sequence[DType | None], outputs: Sequence[DType], dtype: DType, rank: int
) -> str:
    """An input whose dtype is None is a number. Axis 0 is the innermost.

    The kernel takes the sizes of the outer axes, then the numbers, then each array's buffer, offset and strides.
    """
    arrays = [(f"in{i}", "const " + C_TYPES[kind]) for i, kind in enumerate(inputs) if kind is not None]
    arrays += [(f"out{i}", C_TYPES[kind]) for i, kind in enumerate(outputs)]

    parameters = [f"const index_t size{axis}" for axis in range(1, rank)]
    parameters += [f"const real in{i}" for i, kind in enumerate(inputs) if kind is None]
    locate = [f"const index_t i{axis} = outer % size{axis}; outer /= size{axis};" for axis in range(1, rank)]
    for name, c_type in arrays:
        parameters += [f"GLOBAL {c_type} *{name}_data", f"const index_t {name}_offset"]
        parameters += [f"const index_t {name}_{axis}" for axis in range(rank)]
        outer = "".join(f" + i{axis} * {name}_{axis}" for axis in range(1, rank))
        locate.append(f"GLOBAL {c_type} *const {name} = {name}_data + ({name}_offset + begin * {name}_0{outer});")

    loads = [
        f"K(in{i})" if kind is None else f"load_strided(in{i} + i * in{i}_0, in{i}_0, n)"
        for i, kind in enumerate(inputs)
    ]
    body, results = statements(program, loads, dtype)
    for i, (result, kind) in enumerate(zip(results, outputs, strict=True)):
        value = f"{result} != K(0)" if kind == BOOL else result
        body.append(f"store_strided({value}, out{i} + i * out{i}_0, out{i}_0, n);")
    return fill("ops/map", parameters=",\n".join(parameters), locate=locate, body=body)


def many_source(program: Program, kinds: Sequence[Kind], dtype: DType) -> str:
    """The kernel takes the numbers, then each shared number's buffer and offset, and then for each of SETS sets its
    first task, its size, and each array's buffer and offset."""
    named = {kind: [f"in{i}" for i, own in enumerate(kinds) if own == kind] for kind in ("number", "shared")}
    arrays = [f"in{i}" for i, kind in enumerate(kinds) if kind not in named] + [f"out{i}" for i in range(len(program))]
    parameters = [f"const real {name}" for name in named["number"]]
    parameters += [f"GLOBAL const real *{name}_data, const int {name}_offset" for name in named["shared"]]
    choose = []
    for k in range(SETS):
        parameters.append(f"const int first{k}, const int size{k}")
        parameters += [f"GLOBAL real *{name}_{k}, const int {name}_{k}_offset" for name in arrays]
        pointers = "".join(f", {name} = {name}_{k} + {name}_{k}_offset" for name in arrays)
        condition = f"if (task >= first{k}) " if k else ""
        choose.append(f"{condition}size = size{k}, before = first{k}{pointers};")
    forms = {"number": "K(in{})", "shared": "K(in{})", "broadcast": "K(*in{})", "dense": "load(in{} + i, n)"}
    loads = [forms[kind].format(i) for i, kind in enumerate(kinds)]
    body, results = statements(program, loads, dtype)
    body += [f"store({result}, out{i} + i, n);" for i, result in enumerate(results)]
    declare = [f"GLOBAL real {', '.join('*' + name for name in arrays)};"]
    declare += [f"const real {name} = {name}_data[{name}_offset];" for name in named["shared"]]
    return fill("ops/map_many", parameters=",\n".join(parameters), declare=declare, choose=choose, body=body)
