"""Every number that chooses between two correct ways to do something, with its unit and the measurement behind it.

Facts about hardware, formats and kernels' layouts are not here: they stay beside the code that relies on them.
"""
