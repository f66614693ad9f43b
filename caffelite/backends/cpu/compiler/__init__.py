"""The kernel language, and its compiler and cache."""
