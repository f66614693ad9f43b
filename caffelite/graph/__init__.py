"""From a net's message to running passes: which layers, how they connect, and what each pass must keep."""
