"""Runs a utility over many states and decisions. Only this package knows of blocks, layout and devices."""
