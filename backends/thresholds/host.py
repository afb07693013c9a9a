"""Thresholds that hold on every device: of operations, replay and the engine."""
