"""Skips Python: `capture`, automatic replay and the trace cache."""
