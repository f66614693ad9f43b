"""Dropout averaging, transfer learning and deconvnets, on any net."""
