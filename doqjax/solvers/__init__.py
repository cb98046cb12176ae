"""Finds decisions. Solvers hold them as the columns of one real array, and know no problem by name."""
