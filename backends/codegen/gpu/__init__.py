"""The schedule for GPUs."""
