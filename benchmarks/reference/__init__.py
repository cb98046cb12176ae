"""An independent float64 NumPy version of the utilities and of Algorithm 1. It shares no code with doqjax."""
