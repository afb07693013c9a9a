"""Layers that know nothing of time."""
