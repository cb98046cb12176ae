"""Translates traced functions into C99, and a quantizer into a source file and its header."""
