"""Layers with no bottom."""
