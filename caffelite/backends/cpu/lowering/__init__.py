"""Chooses the kernels for each operation."""
