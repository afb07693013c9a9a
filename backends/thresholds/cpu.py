"""Thresholds of the CPU schedule, and of the `cpu` backend."""
