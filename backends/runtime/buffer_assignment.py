"""Lets a recording's temporaries share memory, so that a replay needs as little as a plain call, and stays in cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from rnnx.backends.thresholds import host as thresholds


def last_uses(uses: Sequence[Sequence[int]]) -> dict[int, int]:
    """From the buffers that each command uses, the last command that uses each buffer."""
    return {buffer: command for command, buffers in enumerate(uses) for buffer in buffers}


def assigned_slots(uses: Sequence[Sequence[int]], sizes: Mapping[int, int], apart: Collection[int]) -> dict[int, int]:
    """A slot for each buffer in `sizes`, which has their bytes. One takes over a slot whose last use has passed.

    Those `apart` are filled before the first command, or read after the last, and so have slots of their own.
    """
    slots = {buffer: slot for slot, buffer in enumerate(apart)}
    slot_sizes = [sizes[buffer] for buffer in apart]
    last, free = last_uses(uses), list[int]()  # the latest freed first, since it is likeliest to be in the cache
    for command, buffers in enumerate(uses):
        own = [buffer for buffer in buffers if buffer in sizes and buffer not in apart]
        for buffer in own:
            if buffer in slots:
                continue
            size = sizes[buffer]
            fitting = [s for s in free if size <= slot_sizes[s] <= thresholds.BUFFER_REUSE_MAX_OVERSIZE * size]
            if fitting:
                slots[buffer] = min(fitting, key=slot_sizes.__getitem__)
                free.remove(slots[buffer])
            else:
                slots[buffer] = len(slot_sizes)
                slot_sizes.append(size)
        free[:0] = [slots[buffer] for buffer in own if last[buffer] == command]
    return slots
