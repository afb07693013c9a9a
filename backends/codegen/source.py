"""Kernel sources: the files of `kernels_cl/`, and C for the expressions that go into them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np

from rnnx.backends.array import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from rnnx.backends.ir.expr import Arg, Call, Const, Expr, Program, nodes
from rnnx.backends.ir.functions import FUNCTIONS

C_TYPES = {BOOL: "uchar", INT32: "int", INT64: "long", FLOAT32: "float", FLOAT64: "double"}

# Each is included only where one of its `rx_` functions is called, and may call those of the files before it.
_ON_DEMAND = ("math/rounding", "math/angles", "math/special")

Defines = Mapping[str, object]


@functools.cache
def read(name: str) -> str:
    """A file of `kernels_cl/`, such as "ops/reduce"."""
    return resources.files("rnnx.kernels_cl").joinpath(f"{name}.cl").read_text("utf-8")


def kernel_name(body: str) -> str:
    """The name of the kernel that `body` defines."""
    name: str = re.findall(r"^KERNEL (\w+)", body, re.MULTILINE)[0]
    return name


def fill(name: str, **parts: str | Iterable[str]) -> str:
    """A file with each `$part` replaced. A part of several lines keeps the indentation of its placeholder."""
    texts = {key: part if isinstance(part, str) else "\n".join(part) for key, part in parts.items()}

    def filled(line: str) -> str:
        indent = line[: len(line) - len(line.lstrip(" "))]
        return re.sub(r"\$(\w+)", lambda match: texts[match[1]].replace("\n", "\n" + indent), line)

    return "".join(map(filled, read(name).splitlines(keepends=True)))


@functools.cache
def _calls_into(library: str) -> re.Pattern[str]:
    return re.compile("|".join(re.findall(r"^INLINE \w+ (rx_\w+)", read(library), re.MULTILINE)))


def libraries_called_by(body: str) -> list[str]:
    """Of the rarer math files, in the order in which they must be included."""
    found: list[str] = []
    for library in reversed(_ON_DEMAND):
        if any(map(_calls_into(library).search, [body, *map(read, found)])):
            found.insert(0, library)
    return found


def type_defines(dtype: DType) -> Defines:
    return {"REAL": C_TYPES[dtype], "BITS": 8 * dtype.itemsize if dtype.kind == "f" else 0}


def header(defines: Defines) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in defines.items())


def assemble(
    dialect: str,
    body: str,
    dtype: DType,
    defines: Defines,
    libraries: Sequence[str] = ("dialects/vector", "math/common"),
) -> str:
    """A whole program that computes in `dtype`."""
    defines = {**type_defines(dtype), **defines}
    files = (f"dialects/{dialect}", "dialects/prelude", *libraries, *libraries_called_by(body))
    return "\n".join([header(defines), *map(read, files), body])


def literal(value: float, dtype: DType) -> str:
    if math.isnan(value):
        return "K(NAN)"
    if math.isinf(value):
        return "K(INFINITY)" if value > 0 else "K(-INFINITY)"
    if dtype.kind != "f":
        return f"K({int(value)})"
    return f"K({value!r}{'f' if dtype == FLOAT32 else ''})"


def statements(program: Program, arguments: Sequence[str], dtype: DType) -> tuple[list[str], list[str]]:
    """C that computes `program` from the expressions `arguments`, and the names of its outputs."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for node in nodes(program):
        operands = [names[operand] for operand in node.operands]
        match node:
            case Const():
                names[node] = literal(node.value, dtype)
                continue
            case Arg():
                value = arguments[node.number].format(*operands) if operands else arguments[node.number]
            case Call():
                value = FUNCTIONS[node.function].source.format(*operands)
        names[node] = f"v{len(lines)}"
        lines.append(f"const V {names[node]} = {value};")
    return lines, [names[node] for node in program]


def parameter_types(body: str, dtype: DType, index: object = "int") -> list[type[Any] | None]:
    """The NumPy type of each scalar parameter of the kernel in `body`, and None for each buffer."""
    text = re.sub(r"//.*", "", body).replace("TASK_PARAMETERS", "index_t tasks, index_t share")
    declared = text[text.index("KERNEL ") :].split("(", 1)[1].split(")", 1)[0]
    scalars: dict[str, type[Any]] = {"real": dtype.type, "unsigned": np.uint32, "int": np.int32}
    scalars["index_t"] = np.int64 if index == "long" else np.int32
    return [
        None if "*" in parameter else scalars[parameter.replace("const ", "").split()[0]]
        for parameter in declared.split(",")
    ]
