"""Reads users' states, and saves, loads and exports quantizers."""
