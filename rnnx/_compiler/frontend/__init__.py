"""Runs a cell's Python on symbolic tensors, to make its graph."""
