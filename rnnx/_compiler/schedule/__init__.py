"""From a lowered graph to the loops that a device runs."""
