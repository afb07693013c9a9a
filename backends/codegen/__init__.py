"""Generates and launches kernels, for every backend that compiles C."""
