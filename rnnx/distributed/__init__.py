"""Data-parallel training on MPI. Every rank runs the same script, on its own rows of each batch."""

from rnnx.distributed._world import World, init

__all__ = ["World", "init"]
