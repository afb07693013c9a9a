"""A linear-chain conditional random field. Its recursions are cells, and run fused as any other does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core import Tensor, random
from rnnx._core.context import no_grad
from rnnx._core.convert import as_tensor, as_tensors
from rnnx._engine import dispatch
from rnnx._engine.layout import Index, Layout
from rnnx._ops import ids
from rnnx._ops.indexing import lookup, take
from rnnx._ops.pointwise import where
from rnnx.backends.errors import DTypeError
from rnnx.backends.registry import DeviceSpec
from rnnx.backends.runtime.ids import Bounds
from rnnx.backends.symbolic import counting, derive_array, derive_arrays
from rnnx.nn._layers.basic import blank
from rnnx.nn._module.checks import check_sizes
from rnnx.nn._module.module import Module
from rnnx.nn._recurrent.masks import Grid, axes_in_words

_TAG_RULE = "A target among a CRF's {size} tags must be from {low} to {last}; got {id}. Mask that step."
_NEVER = -1e30  # stands for -inf, so that a tag which nothing leads to makes no gradient NaN


def _finite(scores: Tensor) -> Tensor:
    return scores.clamp(min=_NEVER)


def _neighbours(layout: Layout) -> tuple[Index, Index, Index]:
    """For each position the one before it in its row, and itself if there is none; and each row's last. -1 is none."""
    indices = layout.packed_rows.reshape(layout.live.shape)  # which grow along a row, and are -1 at its dead steps
    latest = np.maximum.accumulate(np.pad(indices, ((1, 0), (0, 0)), constant_values=-1))
    before = layout.pack(latest[:-1])
    return before, np.where(before < 0, np.arange(len(before)), -1), latest[-1]


class CRF(Module):
    """A linear-chain conditional random field, which scores whole paths of tags.

    ```math
    score(y) = start[y_first] + sum_t scores[t, y_t] + sum_t transitions[y_t, y_{t+1}] + end[y_last]
    loss = log(sum_y exp(score(y))) - score(targets)
    ```

    A path y goes through a row's live steps, whatever lies between them. A score of -inf forbids a choice.

    Args:
        tags: The number of tags.
        batch_first: Whether the scores, the tags and the mask have the batch before the steps.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.

    Shapes:
        - scores: (steps, batch, tags).
        - targets, and the result of `decode`: (steps, batch).
        - loss: (batch,).
        - start and end: (tags,).
        - transitions: (tags, tags).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        crf, scores, lengths = nn.CRF(5), rnnx.randn(6, 2, 5), [6, 4]
        crf(scores, rnnx.randint(5, (6, 2)), lengths=lengths).mean().backward()
        assert crf.decode(scores, lengths=lengths).shape == (6, 2)
        ```
    """

    def __init__(
        self, tags: int, *, batch_first: bool = False, device: DeviceSpec = None, dtype: DTypeLike | None = None
    ) -> None:
        check_sizes(self, tags=tags)
        self.tags, self.batch_first = tags, batch_first
        self.start = blank(tags, device=device, dtype=dtype)
        self.end = blank(tags, device=device, dtype=dtype)
        self.transitions = blank(tags, tags, device=device, dtype=dtype)
        self._initialise()

    def _initialise(self) -> None:
        for _, parameter in self._own_parameters():
            parameter.copy_(random.generator().uniform(-0.1, 0.1, parameter.shape))

    def _settings(self) -> str:
        return self._shown(self.tags, batch_first=False)

    def _as_member(self) -> NoReturn:
        raise ValueError(
            "A CRF scores whole paths, so it cannot be a Sequencer's member, nor be written as ONNX. Call it, or its "
            "decode, on the Sequencer's output."
        )

    def _laid_out(self, given: Any, lengths: Any, mask: Any) -> tuple[Tensor, Layout]:
        """The scores of the live steps, (positions, tags), and where those lie."""
        scores = as_tensors([given, self.start], "CRF")[0]
        if scores.ndim != 3 or scores.shape[2] != self.tags:
            raise ValueError(
                f"CRF expects scores of shape ({axes_in_words(self.batch_first)}, {self.tags}); got {scores.shape}. "
                "For a single sequence, add a batch axis of size 1."
            )
        if scores.dtype != self.start.dtype:
            raise DTypeError(f"This CRF needs scores in {self.start.dtype}; got {scores.dtype}. The scores come first.")
        scores = scores.transpose(0, 1) if self.batch_first else scores
        layout = Layout(Grid("CRF", self.batch_first, *scores.shape[:2]).masks(lengths, mask, None))
        return layout.pack(scores), layout

    def _tags(self, targets: Any, layout: Layout) -> ids.Rows:
        """The targets of the live steps."""
        tags = ids.as_ids(targets, self.start.device, "CRF's targets")
        expected = (layout.batch, layout.length) if self.batch_first else (layout.length, layout.batch)
        if tags.shape != expected:
            axes = axes_in_words(self.batch_first)
            raise ValueError(f"CRF expects targets of shape ({axes}) = {expected}, like its scores; got {tags.shape}.")
        live = layout.pack(tags.T if self.batch_first else tags)
        return ids.rows_of(live, Bounds(_TAG_RULE, self.tags), self.start.device)

    def _loop(
        self, step: Any, x: Tensor, layout: Layout, first: Tensor, widths: Sequence[int]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The step's first state is its output. Its last starts as `first` in every row, and the others as zeros."""
        starts = [*[None] * (len(widths) - 1), _finite(first).expand(layout.batch, self.tags)]
        return dispatch.run(self, step, x, layout, starts, widths, x.dtype)

    def _all_paths(self, scores: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The log of the sum over all paths, as a part for each position and one for each row's end."""
        transitions = _finite(self.transitions)

        def step(own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            reached = states[-1] + _finite(own)
            peak = reached.amax(-1, keepdim=True).detach()  # taken out, so that long rows lose no digits
            reached = reached - peak
            return [peak, reached, (reached[:, :, None] + transitions).logsumexp(1)]

        peaks, (_, last, _) = self._loop(step, scores, layout, self.start, (1, self.tags, self.tags))
        return peaks.squeeze(1), (last + _finite(self.end)).logsumexp(1)

    def _one_path(self, scores: Tensor, tags: ids.Rows, layout: Layout) -> tuple[Tensor, Tensor]:
        """The score of the path through `tags`, in the same two parts."""
        count, device = scores.shape[0], scores.device
        before, first, last = derive_arrays([(count,), (count,), (layout.batch,)], _neighbours, layout.operand)

        def at(positions: Any) -> ids.Rows:
            """The tags at these positions, and none at -1."""
            picked = device.take(tags.index.view((count, 1), (1, 1)), positions)
            present = ids.Rows.constant(derive_array(positions.shape, np.minimum, positions, 0), self.tags, device)
            return present.further(ids.Rows(picked, positions.shape, self.tags), 1)

        def entries(table: Tensor, stride: int) -> ids.Rows:
            starts = derive_array((count,), operator.mul, counting(count), stride)
            return ids.Rows.constant(starts, table.numel(), device)

        emitted = take(scores.flatten(), entries(scores, self.tags).further(tags, 1))
        moves = entries(self.transitions, 0).further(at(before), self.tags).further(tags, 1)
        return emitted + take(self.transitions.flatten(), moves) + take(self.start, at(first)), take(self.end, at(last))

    def forward(self, scores: Any, targets: Any, *, lengths: Any = None, mask: Any = None) -> Tensor:
        """The negative log-likelihood of each row's targets.

        Args:
            scores: (steps, batch, tags).
            targets: The right tags, (steps, batch).
            lengths: (batch,) integers, for right padding.
            mask: (steps, batch) booleans. A False step is never read.

        Returns:
            The losses, (batch,). A row without a live step has a loss of 0.
        """
        live, layout = self._laid_out(scores, lengths, mask)
        own_steps, own_end = self._one_path(live, self._tags(targets, layout), layout)
        all_steps, all_ends = self._all_paths(live, layout)
        ends = where(as_tensor(derive_array((layout.batch,), np.any, layout.live, 0), live), all_ends - own_end, 0)
        losses: Tensor = layout.unpack(all_steps - own_steps).sum(0) + ends
        return losses

    @no_grad
    def decode(self, scores: Any, *, lengths: Any = None, mask: Any = None) -> Tensor:
        """Each row's best path, by the Viterbi algorithm.

        Args:
            scores: (steps, batch, tags).
            lengths: (batch,) integers, for right padding.
            mask: (steps, batch) booleans. A False step is never read.

        Returns:
            The tags, (steps, batch), with -1 at masked steps.
        """
        live, layout = self._laid_out(scores, lengths, mask)
        transitions = _finite(self.transitions)
        arrivals = transitions.T

        def viterbi(own: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            """The best score of a path that ends here at each tag."""
            reached = states[-1] + _finite(own)
            reached = reached - reached.amax(-1, keepdim=True)
            return [reached, (reached[:, :, None] + transitions).amax(1)]

        def backtrack(reached: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            """The best tag, given the score of moving from each to the one that follows."""
            tag = (reached + states[-1]).argmax(-1)
            return [(tag[:, None] + 1).to(dtype=reached.dtype), lookup(arrivals, tag, None)]

        back = layout.reversed
        reached, _ = self._loop(viterbi, live, layout, self.start, (self.tags, self.tags))
        counted_from_one, _ = self._loop(backtrack, back.repack(reached, layout), back, self.end, (1, self.tags))
        tags: Tensor = (back.unpack(counted_from_one).squeeze(2) - 1).long()
        return tags.T if self.batch_first else tags
