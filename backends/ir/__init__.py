"""What a device is asked to run: pointwise programs, time loops and standard layers."""
