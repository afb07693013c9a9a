"""The freshly initialised twin that a BiSequencer runs backward."""

from __future__ import annotations

import copy

from rnnx.nn._module.module import Module
from rnnx.nn._recurrent.sequence import SequenceModule


def _construct_again(module: Module) -> None:
    arguments = module._arguments and module._arguments.copied(module._parts_held())
    if arguments is None:
        if any(parameter.requires_grad for _, parameter in module._own_parameters()):
            raise ValueError(
                f"BiSequencer makes its twin by calling {type(module).__name__}'s constructor again, but its arguments "
                "cannot be copied, or were left out of a pickle. Pass the backward module too: BiSequencer(fwd, bwd)."
            )
        return
    fresh = dict(type(module)(*arguments.args, **arguments.kwargs).named_parameters())
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and name in fresh and fresh[name].shape == parameter.shape:
            parameter.copy_(fresh[name])


def twin_of(original: Module) -> Module:
    """A copy with fresh weights. A user's module draws them by running its constructor again."""
    twin = copy.deepcopy(original)
    for _, module in reversed(list(twin._named_modules())):
        vars(module).pop("_forward_hooks", None)  # which no handle could remove
        if isinstance(module, SequenceModule):
            module.forget()
        if module._has_own_constructor():
            _construct_again(module)
        elif any(parameter.requires_grad for _, parameter in module._own_parameters()):
            module._initialise()
    return twin
