"""Kernels for single operations, outside time loops."""
