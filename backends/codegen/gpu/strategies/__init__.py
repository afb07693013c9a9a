"""The ways to run a time loop on a GPU."""
