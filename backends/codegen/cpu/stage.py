"""Fills in kernels_cl/cpu/stage.cl for one stage of matmuls and an epilogue."""

from __future__ import annotations

from rnnx.backends.codegen import source
from rnnx.backends.codegen.loop_source import START, LoopSource
from rnnx.backends.ir.loop import At, Stage

_SEQUENCES = (At.STEP, At.OLD, At.NEW)  # slots with rows for every step


def stage_source(number: int, text: LoopSource, pairs_column: int) -> str:
    """`pairs_column` is where a row of the scratch buffer has room for a left operand in bfloat16."""
    stages = text.loop.stages
    stage = stages[number]
    first_weight = sum(len(earlier.matmuls) for earlier in stages[:number])
    locate = text.locate(stage)
    matmuls: list[str] = []
    gates: list[str] = []
    for i, matmul in enumerate(stage.matmuls):
        left, count = matmul.left, matmul.gates
        results = f"gates + {len(gates)} * vectors * LANES"
        operand = f"{text.address(left, 'first_row')}, {text.row_stride(left)}, end_row - first_row"
        operand += f", {text.dim(left.width)}"
        matmuls.append(f"if (parts > 1) fetch_rows({operand});")
        matmuls.append(
            f"multiply({operand}, weight{first_weight + i}, {count} * first, {count} * end, step[PING], "
            f"{results}, gates_row, gates + {text.dim(pairs_column)});"
        )
        locate.append(f"GLOBAL const real *const matmul{i} = {results} + (row - first_row) * gates_row;")
        gates += [f"load(matmul{i} + unit * {count} + {gate} * LANES, LANES)" for gate in range(count)]
    finish = []
    for i, store in enumerate(stage.stores):
        if store.reduce:
            locate.append(f"V total{i} = {START[store.reduce]};")
            finish += [f"FOLD_LANES(total{i}, rx_{store.reduce});", f"*out{i} = first_lane(total{i});"]
    return source.fill(
        "cpu/stage",
        number=str(number),
        units=text.dim(stage.units),
        reduces=str(int(bool(finish))),
        matmuls=matmuls,
        locate=locate,
        prefetches=_prefetches(stage, text),
        epilogue=text.epilogue(stage, gates, {i: f"total{i}" for i in range(len(stage.stores))}),
        finish=finish,
    )


def _prefetches(stage: Stage, text: LoopSource) -> list[str]:
    """For the pointers of `LoopSource.locate` that move through a whole sequence."""
    reads = [("PREFETCH", f"in{i}", ref) for i, ref in enumerate(stage.loads)]
    writes = [("PREFETCH_TO_WRITE", f"out{i}", store.target) for i, store in enumerate(stage.stores)]
    moving = [(macro, name, ref) for macro, name, ref in (*reads, *writes) if ref.at in _SEQUENCES and ref.width > 1]
    strides = {ref.slot: text.row_stride(ref) for _, _, ref in moving}
    return [f"{macro}({name} + unit + ROWS_AHEAD({ref.at.name}) * {strides[ref.slot]});" for macro, name, ref in moving]
