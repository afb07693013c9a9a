"""`convert` and `revert`. PyTorch is imported only when they are called."""

from __future__ import annotations

from typing import TypeVar

from rnnx.interop._fuse import check_torch_module

Model = TypeVar("Model")


def convert(model: Model) -> Model:
    """Makes every `torch.nn.LSTM`, `GRU` and `RNN` in a PyTorch model run on rnnx, in place. Returns `model`.

        model = rnnx.interop.convert(model)
        y, (h, c) = model.lstm(x)
        print(rnnx.explain(model, x))

    model  any `torch.nn.Module`, which may itself be such a layer

    Each layer keeps its class, its parameters, its hooks, its arguments and their shapes. A call is PyTorch's own under
    tracing, export, scripting and half precision, and wherever that is faster; `rnnx.explain` says which and why.
    """
    check_torch_module("convert", model, "rnnx's own layers need no converting.")
    from rnnx.interop._torch import converted

    for layer in converted.layers_in(model):
        converted.install(layer)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, so that nothing of rnnx is left in the model or in a pickle of it. Returns `model`.

    torch.save(rnnx.interop.revert(model), "model.pt")
    """
    check_torch_module("revert", model, "rnnx's own layers need no reverting.")
    from rnnx.interop._torch import converted

    for layer in converted.layers_in(model):
        converted.uninstall(layer)
    return model
