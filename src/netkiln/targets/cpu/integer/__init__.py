"""Quantised layers: finding them, and packing their operands for the integer micro-kernels."""
