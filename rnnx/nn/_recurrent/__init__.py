"""Cells, and the modules that run over sequences."""
