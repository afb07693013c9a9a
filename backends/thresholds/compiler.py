"""Thresholds of the cell compiler, which hold on every device."""
