"""Averaging over thinned nets, and the study of dropout."""
