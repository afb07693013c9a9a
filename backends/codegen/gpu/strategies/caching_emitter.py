"""Emits the C of a block-persistent kernel, whose stages find what they read in caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rnnx.backends.array import DType
from rnnx.backends.codegen.gpu.strategies.caches import WRITTEN_AT, Cache, Kind
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, Location, column_index
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.ir.loop import At, Loop, Ref


class CachingEmitter(Emitter):
    """The current row is `row` in the batch, and `r` in the block."""

    def __init__(
        self,
        loop: Loop,
        dtype: DType,
        rows: int,
        tilings: Sequence[Tiling],
        sizes_vary: bool,
        parts: int,
        cache_of: Mapping[Ref, Cache],
    ) -> None:
        super().__init__(loop, dtype, rows, tilings, sizes_vary, parts)
        self.cache_of, self.has_constant_parts = cache_of, not sizes_vary

    def _half(self, cache: Cache, at: At) -> str:
        """Where the cache's part for these rows of the slot starts."""
        if cache.kind is not Kind.STATE:
            return "0"
        return f"(step[{'PING' if at in WRITTEN_AT else 'PONG'}] ? {self.rows * cache.width} : 0)"

    def _in_cache(self, ref: Ref, row: str = "r") -> Location:
        cache = self.cache_of[ref]
        start = f"{self._half(cache, ref.at)} + {ref.column - cache.column}"
        if ref.at is not At.SHARED:
            start += f" + {row} * {cache.width}"
        if self.parts > 1:  # a nest's indices count from the first part's columns
            start += f" - part * {cache.width}"
        return Location(cache.name, start)

    def _writes_through(self, cache: Cache) -> bool:
        return self.loop.is_flat or cache.at is At.OLD

    def location(self, ref: Ref) -> Location:
        return self._in_cache(ref) if ref in self.cache_of else super().location(ref)

    def destinations(self, ref: Ref) -> list[Location]:
        if ref in self.cache_of and self._writes_through(self.cache_of[ref]):
            return [super().location(ref), self._in_cache(ref)]
        return [self.location(ref)]

    def rvalue(self, ref: Ref) -> str:
        """The current `unit` of a ref, in a vector stage."""
        if ref not in self.cache_of:
            return self.element(ref)
        array, start = self._in_cache(ref)
        return f"({array} + {start})[{column_index(ref)}]"

    def lvalue(self, ref: Ref) -> str:
        if ref in self.cache_of and self._writes_through(self.cache_of[ref]):
            return f"{self.element(ref)} = {self.rvalue(ref)}"
        return self.rvalue(ref)

    def cached_matmul(self, number: int, results: str) -> str:
        left = self.tilings[number].matmul.left
        cache, (array, start) = self.cache_of[left], self._in_cache(left, row="0")
        is_aligned = all(size % QUAD == 0 for size in (cache.width, left.column - cache.column, left.width))
        return self.persistent_matmul(number, results, f"({array} + {start})", left.width, cache.width, is_aligned)

    def _in_slot(self, cache: Cache, at: At, step: str = "step") -> str:
        """A pointer to what the cache holds first."""
        return f"{self.address(cache.ref(at), 'first_row', step)} + part * {cache.width}"

    def _copy(self, macro: str, cache: Cache, at: At, rows: str) -> str:
        ends = f"{cache.name} + {self._half(cache, at)}, {self._in_slot(cache, at)}"
        return f"{macro}({ends}, {rows}, {cache.width}, {self.loop.widths[cache.slot]});"

    def fill(self, cache: Cache) -> list[str]:
        """Fills a cache with what its slot holds when the launch starts."""
        if cache.kind is Kind.INPUT or cache.at is At.STEP:
            return []
        height = "step[LIVE]" if cache.at in (At.OLD, At.BEFORE) else "all_rows"
        rows = "1" if cache.at is At.SHARED else f"MIN(ROWS, {height} - first_row)"
        # Going backward, a row may become live at a step that reads either half.
        halves = [At.PING, At.PONG] if cache.at is At.PING else [cache.at]
        return [self._copy("FILL_CACHE", cache, at, rows) for at in halves]

    def prefetch(self, cache: Cache, step: str) -> str:
        sizes = f"{cache.width}, {self.loop.widths[cache.slot]}"
        return f"PREFETCH(next_{cache.name}, {self._in_slot(cache, cache.at, step)}, {sizes}, {step})"

    def write_back(self, cache: Cache) -> list[str]:
        """After a step."""
        is_written = cache.kind in (Kind.STATE, Kind.WRITTEN)
        if not is_written or self._writes_through(cache) or cache.slot in self.loop.scratch_slots:
            return []
        condition = "IS_KEPT" if cache.at is At.BEFORE else "A_ROW_ENDS"
        return [f"if ({condition}) {self._copy('WRITE_BACK', cache, WRITTEN_AT.get(cache.at, cache.at), 'rows')}"]
