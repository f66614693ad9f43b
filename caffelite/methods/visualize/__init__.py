"""Deconvnets, receptive fields, and the report on what units respond to."""
