"""Sizes and host values that differ from one replay to the next.

While a call is recorded, a size that varies is a `Size`, and a mask or a table made from one is a `HostArray`. Each has
this call's value, and an expression that gives any other call's. Code that branches on one leaves a guard. Code that
needs the plain value, as `range` and NumPy do, pins it: that leaves a guard on the exact value. So code that knows
nothing of this package is still replayed rightly, only for fewer calls.
"""

from rnnx.backends.symbolic.host import (
    HostArray,
    counting,
    derive,
    derive_array,
    derive_arrays,
    derive_count,
    derive_object,
    pinned,
)
from rnnx.backends.symbolic.scope import Scope, Symbol, Symbolic, open_scopes, value_of
from rnnx.backends.symbolic.size import Size, are_same

__all__ = [
    "HostArray",
    "Scope",
    "Size",
    "Symbol",
    "Symbolic",
    "are_same",
    "counting",
    "derive",
    "derive_array",
    "derive_arrays",
    "derive_count",
    "derive_object",
    "open_scopes",
    "pinned",
    "value_of",
]
