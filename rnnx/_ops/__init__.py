"""Everything that computes on tensors."""

from rnnx._ops import methods

methods.attach()
