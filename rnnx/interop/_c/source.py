"""The text of an exported program's two files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from string import Template
from typing import NamedTuple

from rnnx._version import __version__
from rnnx.backends.codegen import source as kernels
from rnnx.interop._c import names
from rnnx.interop._c.memory import PANEL, Memory
from rnnx.interop._c.names import Port
from rnnx.interop._c.program import Program
from rnnx.interop._c.stages import indented, stage_lines

# The kernels' math assumes a `long` of 64 bits, and that a left shift of an `int` wraps. C promises neither.
_PORTABLE = {"unsigned long": "uint64_t", "(long)": "(int64_t)", " << 23": " TO_EXPONENT"}


class Files(NamedTuple):
    header: str
    source: str
    weight_bytes: int
    state_bytes: int


def _template(file: str, **parts: object) -> str:
    return Template(resources.files(__package__).joinpath(f"templates/{file}").read_text("utf-8")).substitute(parts)


def _math(body: str) -> str:
    """The functions with which rnnx's kernels compute, so that the file needs no math library."""
    text = "\n".join(map(kernels.read, ["math/common", *kernels.libraries_called_by(body)]))
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r" *//.*", "", text))
    for theirs, portable in _PORTABLE.items():
        text = text.replace(theirs, portable)
    own = sorted(set(re.findall(r"OWN_\w+", text)) - {"OWN_TANH"})  # which the dialect has
    return kernels.header({"BITS": 32, **dict.fromkeys(own, 1)}) + text


def _c_type(port: Port) -> str:
    return "float" if port.value.kind == "f" else "int32_t"


def _parameters(xs: Sequence[Port], ys: Sequence[Port]) -> str:
    return ", ".join(
        [*(f"const {_c_type(x)} *{x.parameter}" for x in xs), *(f"{_c_type(y)} *{y.parameter}" for y in ys)]
    )


def _numbered(ports: Sequence[Port], stem: str) -> list[Port]:
    """With names that nothing in the source can clash with."""
    return [port._replace(parameter=f"{stem}{number}") for number, port in enumerate(ports)]


def _described(port: Port) -> str:
    what = {"f": "floats", "i": "integers", "b": "booleans, as 0 or 1"}[port.value.kind]
    one = {"f": "one float", "i": "one integer, such as a token id", "b": "one boolean, as 0 or 1"}[port.value.kind]
    return f" *   {port.parameter}: " + (f"{what}, of shape {port.value.shape}" if port.value.shape else one)


def _step_lines(program: Program, memory: Memory) -> Iterable[str]:
    for stage in program.stages:
        yield from stage_lines(stage, memory)
    for fault in program.faults:
        yield "if ({}[{}] != 0) return 1;".format(*memory.address(fault))
    for stage in program.last_stages:
        yield from stage_lines(stage, memory)


def files(program: Program, stem: str, error: float | None, lists: Mapping[str, Sequence[int]]) -> Files:
    """`error` is that of int8 weights, if it is known. Each of `lists` becomes a macro of the header."""
    name = names.prefix(stem)
    xs, ys = names.ports(program.inputs, "x", "INPUTS"), names.ports(program.outputs, "y", "OUTPUTS")
    own_xs, own_ys = _numbered(xs, "input"), _numbered(ys, "output")
    memory = Memory(program, {port.value.name.slot: port.parameter for port in (*own_xs, *own_ys)})
    step = "\n".join(indented(_step_lines(program, memory)))
    starts = [
        f"memcpy(state->states[0] + {at}, {first}, sizeof(float) * {n});" for at, first, n in memory.first_states()
    ]

    upper, ports = name.upper(), [*xs, *ys]
    macros: dict[str, object] = {f"{upper}_{port.macro}": port.value.name.width for port in ports}
    macros |= {f"{upper}_{key}": f"{{{', '.join(map(str, numbers))}}}" for key, numbers in lists.items()}
    arrays = [f"{_c_type(port)} {port.parameter}[{upper}_{port.macro}] = {{0}};" for port in ports]
    header = _template(
        "header.h",
        name=name,
        version=__version__,
        shapes="\n".join(map(_described, ports)),
        weight_bytes=f"{memory.constant_bytes:,}",
        state_bytes=f"{memory.state_bytes:,}",
        error=""
        if error is None
        else f"\n * With its weights in int8, the example's outputs have a relative error of {error:.2g}.",
        arrays=" ".join(arrays),
        arguments=", ".join(port.parameter for port in ports),
        macros=kernels.header(macros),
        state_floats=memory.state_floats,
        scratch_floats=memory.scratch_floats,
        parameters=_parameters(xs, ys),
    )
    own = [*own_xs, *own_ys]
    libraries = [_math(step)]
    if any(stage.matmuls for stage in program.stages):
        libraries.append(_template("matmul.c", panel=PANEL))
    if any(stage.solver for stage in program.stages):
        libraries.append(_template("solver.c"))
    source = _template(
        "source.c",
        name=name,
        header=header,
        dialect=_template("dialect.c"),
        libraries="\n".join(libraries),
        constants="\n\n".join(memory.definitions()),
        step=step,
        starts="".join(f"\n    {line}" for line in starts),
        parameters=_parameters(own_xs, own_ys),
        state_floats=memory.state_floats,
        tiny_inputs="".join(
            f" || may_be_tiny({x.parameter}, {x.value.name.width})" for x in own_xs if x.value.kind == "f"
        ),
        unused=" ".join(f"(void){port.parameter};" for port in own_xs),
        arguments=", ".join(port.parameter for port in own),
        at_step=", ".join(f"{port.parameter} + t * {port.value.name.width}" for port in own),
    )
    return Files(header, source, memory.constant_bytes, memory.state_bytes)
