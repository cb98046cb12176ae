"""Judges quantizers: reports, sweeps over sizes, comparisons and bounds."""
