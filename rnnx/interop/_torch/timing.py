"""A call's forward and backward passes as work that can be timed, which the user's own graph never notices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from rnnx._scan.race import Work
from rnnx._scan.recurrence import Results
from rnnx.interop._torch.row_flow import tensors_in


def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


class _Sources(TorchFunctionMode):
    """Finds the tensors from outside that get a gradient through the operations inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, torch.Tensor] = {}
        self._first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs or {})):
            if tensor.requires_grad and (tensor.grad_fn is None or tensor.grad_fn._sequence_nr() < self._first_node):
                self.found[id(tensor)] = tensor
        return func(*args, **(kwargs or {}))


def _unnoticed(sources: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradient can be taken without running a hook, or a node of the graph that made another of them."""
    upstream: set[Any] = set()
    waiting = [source.grad_fn for source in sources if source.grad_fn is not None]
    while waiting:
        earlier = {node for node, _ in waiting.pop().next_functions if node is not None} - upstream
        upstream |= earlier
        waiting += earlier
    quiet = [source for source in sources if not (source._backward_hooks or source.retains_grad)]
    return [source for source in quiet if get_gradient_edge(source).node not in upstream]


def with_backward_pass(
    run: Callable[[], Results], leaves: Sequence[Any], one_step: Callable[[], object], torch_device: torch.device
) -> Work:
    """`leaves` are the call's input and states. `one_step` shows what else the step uses."""
    targets: list[torch.Tensor] = []
    if torch.is_grad_enabled():
        with _Sources() as sources:
            one_step()
        learning = {id(leaf): leaf for leaf in leaves if leaf is not None and leaf.requires_grad}
        targets = _unnoticed((sources.found | learning).values())

    def work() -> None:
        outputs, finals = run()
        results = [y for y in outputs if y.requires_grad] or [final for final in finals if final.requires_grad]
        if results and targets:
            torch.autograd.grad(results, targets, [torch.ones_like(y) for y in results], allow_unused=True)
        if torch_device.type == "cuda":
            torch.cuda.synchronize(torch_device)

    return work
