"""From sequences to batches: NumPy arrays and the masks that go with them."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rnnx._core.convert import host_array, integers
from rnnx.backends.runtime.ids import Bounds

__all__ = ["Streams", "Vocabulary", "batch_by_length", "pack", "pad"]

_ID_RULE = "An id in a vocabulary of {size} must be from {low} to {last}; got {id}. Is it the model's vocabulary?"


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, (int, np.integer)) or count < 1:
            raise ValueError(f"{name} must be an integer of at least 1; got {count!r}.")


class Vocabulary:
    """Numbers tokens: `padding` is 0, `unknown` comes next, and then the rest, commonest first.

    Either may be None. Without `unknown`, encoding a new token is an error. With the same two,
    `Vocabulary(saved.tokens)` gives every token the id that it had, so `tokens` is all that a file needs.

    Args:
        tokens: All the tokens of a corpus, with their repeats.
        min_count: A token that occurs less often is left out.
        max_size: The largest number of ids, with those of `padding` and `unknown`.
        padding: The token that pads a batch.
        unknown: The token that stands for any other.

    Example:
        ```python
        from rnnx import data

        vocabulary = data.Vocabulary("to be or not to be".split())
        assert vocabulary.encode(["to", "be", "happy"]).tolist() == [2, 3, 1]
        assert vocabulary.decode([2, 3, 1]) == ["to", "be", "<unk>"]
        ```
    """

    def __init__(
        self,
        tokens: Iterable[Hashable],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        padding: Hashable = "<pad>",
        unknown: Hashable = "<unk>",
    ) -> None:
        special = list(dict.fromkeys(token for token in (padding, unknown) if token is not None))
        if max_size is not None and max_size < len(special):
            raise ValueError(f"max_size counts {special} too, so it must be at least {len(special)}; got {max_size}.")
        common = [token for token, count in collections.Counter(tokens).most_common() if count >= min_count]
        self.tokens: list[Any] = list(dict.fromkeys([*special, *common]))[:max_size]
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        self._unknown = None if unknown is None else self._ids[unknown]

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tokens)

    def __contains__(self, token: Hashable) -> bool:
        return token in self._ids

    def __getitem__(self, token: Hashable) -> int:
        number = self._ids.get(token, self._unknown)
        if number is None:
            raise KeyError(f"{token!r} is not in the vocabulary, which has no `unknown` token to stand for it.")
        return number

    def encode(self, tokens: Iterable[Hashable]) -> NDArray[np.int64]:
        """The ids of a sequence of tokens, as a NumPy vector of int64."""
        return np.fromiter(map(self.__getitem__, tokens), np.int64)

    def decode(self, ids: ArrayLike) -> list[Any]:
        """The tokens of a vector of ids, as a list."""
        numbers = integers(ids, "Token ids")
        if numbers.ndim != 1:
            raise ValueError(f"decode takes one sequence of ids; got shape {numbers.shape}.")
        Bounds(_ID_RULE, len(self)).check(numbers)
        return [self.tokens[number] for number in numbers]


def _batched(
    sequences: list[NDArray[Any]], starts: Sequence[tuple[int, int]], shape: tuple[int, int], value: float
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A (steps, rows) batch with each sequence at its (first step, row), and its mask."""
    filled = [sequence for sequence in sequences if len(sequence)] or sequences[:1]
    if len(found := {sequence.shape[1:] for sequence in filled}) > 1:
        raise ValueError(f"Sequences may differ only in length; their steps have the shapes {sorted(found)}.")
    dtype = np.result_type(*{sequence.dtype for sequence in filled})
    with np.errstate(invalid="ignore"):
        if not np.array_equal(np.array(value).astype(dtype), np.array(value), equal_nan=True) and dtype.kind != "f":
            dtype = np.result_type(dtype, np.array(value))
    batch, mask = np.full((*shape, *filled[0].shape[1:]), value, dtype), np.zeros(shape, bool)
    for sequence, (first, row) in zip(sequences, starts, strict=True):
        if len(sequence):
            batch[first : first + len(sequence), row], mask[first : first + len(sequence), row] = sequence, True
    return batch, mask


def _arrays(sequences: Iterable[ArrayLike]) -> list[NDArray[Any]]:
    arrays = [host_array(sequence) for sequence in sequences]
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError(f"A batch is made from a list of sequences; got {'single numbers' if arrays else 'none'}.")
    return arrays


def pad(
    sequences: Iterable[ArrayLike],
    *,
    side: Literal["left", "right"] = "right",
    value: float = 0,
    batch_first: bool = False,
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Pads sequences of any lengths into one batch.

    Args:
        sequences: Arrays or lists of shape (steps, ...), which differ only in their steps.
        side: Where the padding goes, "right" or "left".
        value: What the padding holds.
        batch_first: Whether the results have the batch before the steps.

    Returns:
        Two NumPy arrays. The batch is (longest, sequences, ...). Its `mask` is (longest, sequences), and False at the
            padding.

    Example:
        ```python
        from rnnx import data

        batch, mask = data.pad([[1, 2, 3], [4]], batch_first=True)
        assert batch.tolist() == [[1, 2, 3], [4, 0, 0]] and mask[1].tolist() == [True, False, False]
        ```
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right'; got {side!r}.")
    arrays = _arrays(sequences)
    steps = max(map(len, arrays))
    starts = [(steps - len(array) if side == "left" else 0, row) for row, array in enumerate(arrays)]
    batch, mask = _batched(arrays, starts, (steps, len(arrays)), value)
    return (batch.swapaxes(0, 1), mask.T) if batch_first else (batch, mask)


def pack(
    sequences: Iterable[ArrayLike], steps: int, *, value: float = 0, batch_first: bool = False
) -> tuple[NDArray[Any], NDArray[np.bool_], NDArray[np.bool_]]:
    """Packs several sequences into each row of a batch, so that little of it is padding.

    From the longest on, each goes to the fullest row that has room. Only lengths count, so targets pack like inputs.

    Args:
        sequences: Arrays or lists of shape (steps, ...), which differ only in their steps.
        steps: The length of a row. No sequence may be longer.
        value: What the padding holds.
        batch_first: Whether the results have the batch before the steps.

    Returns:
        Three NumPy arrays. The batch is (steps, rows, ...). Its `mask` and its `reset`, which is True at each
            sequence's first step, are (steps, rows).

    Example:
        ```python
        from rnnx import data

        batch, mask, reset = data.pack([[1, 2], [3, 4, 5], [6]], steps=4, batch_first=True)
        assert batch.tolist() == [[3, 4, 5, 6], [1, 2, 0, 0]]
        assert reset[0].tolist() == [True, False, False, True]
        ```
    """
    _check_counts(steps=steps)
    arrays = _arrays(sequences)
    rooms: list[tuple[int, int]] = []  # (free steps, row), ascending
    starts = [(0, 0)] * len(arrays)
    for number, array in sorted(enumerate(arrays), key=lambda entry: -len(entry[1])):
        if len(array) > steps:
            raise ValueError(
                f"Sequence {number} has {len(array)} steps, and a row has {steps}. Cut it, or raise steps."
            )
        found = bisect.bisect_left(rooms, (len(array), 0))
        free, row = rooms.pop(found) if found < len(rooms) else (steps, len(rooms))
        starts[number] = steps - free, row
        bisect.insort(rooms, (free - len(array), row))
    batch, mask = _batched(arrays, starts, (steps, len(rooms)), value)
    reset = np.zeros_like(mask)
    for array, start in zip(arrays, starts, strict=True):
        if len(array):
            reset[start] = True
    return (batch.swapaxes(0, 1), mask.T, reset.T) if batch_first else (batch, mask, reset)


def batch_by_length(
    lengths: ArrayLike, batch: int, *, seed: int | np.random.Generator | None = None
) -> list[NDArray[np.intp]]:
    """Groups sequences of similar lengths into batches.

    Args:
        lengths: The length of each sequence, (sequences,).
        batch: The largest number of sequences in a batch.
        seed: A seed or a NumPy generator. With one, both the batches and sequences of equal length come in random
            order.

    Returns:
        A vector of indices into `lengths` for each batch. Every sequence is in exactly one.

    Example:
        ```python
        from rnnx import data

        assert [rows.tolist() for rows in data.batch_by_length([9, 2, 8, 3], 2)] == [[1, 3], [2, 0]]
        ```
    """
    _check_counts(batch=batch)
    sizes = integers(lengths, "lengths")
    if sizes.ndim != 1:
        raise ValueError(f"lengths must hold one number for each sequence; got shape {sizes.shape}.")
    rng = None if seed is None else np.random.default_rng(seed)
    order = np.arange(len(sizes)) if rng is None else rng.permutation(len(sizes))
    order = order[np.argsort(sizes[order], kind="stable")]
    starts = np.arange(0, len(order), batch)
    return [order[start : start + batch] for start in (starts if rng is None else rng.permutation(starts))]


class Streams:
    """One long sequence cut into `batch` contiguous rows, and read in windows, for truncated backpropagation.

    Each window is (inputs, targets), both (steps, batch, ...), with the targets one step on. It continues the window
    before it, so carry the state. The last may be shorter. Fewer than `batch` steps at the end are left out.

    Args:
        sequence: The whole sequence, (length, ...).
        batch: The number of rows.
        steps: The length of a window.

    Example:
        ```python
        import numpy as np
        from rnnx import data

        inputs, targets = data.Streams(np.arange(20), batch=2, steps=3)[0]
        assert inputs.T.tolist() == [[0, 1, 2], [10, 11, 12]] and (targets == inputs + 1).all()
        ```
    """

    def __init__(self, sequence: ArrayLike, batch: int, steps: int) -> None:
        _check_counts(batch=batch, steps=steps)
        (whole,) = _arrays([sequence])
        if len(whole) < 2 * batch:
            raise ValueError(f"{batch} streams need a sequence of at least {2 * batch} steps; got {len(whole)}.")
        self._rows = whole[: len(whole) // batch * batch].reshape(batch, -1, *whole.shape[1:])
        self._steps = steps

    def __len__(self) -> int:
        return len(range(0, self._rows.shape[1] - 1, self._steps))

    def __getitem__(self, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
        first = range(len(self))[number] * self._steps
        window = self._rows[:, first : first + self._steps + 1].swapaxes(0, 1)
        window = window.astype(np.int64 if window.dtype.kind in "iu" else window.dtype, order="C")
        return window[:-1], window[1:]

    def __iter__(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        return (self[number] for number in range(len(self)))
