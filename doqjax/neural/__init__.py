"""Flax networks and their training."""
