"""Fuses kernel calls, gives them memory, and runs them on all cores."""
