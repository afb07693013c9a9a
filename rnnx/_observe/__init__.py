"""Finds what the user's Python reads, writes and calls, by following one thread's bytecode as it runs."""
