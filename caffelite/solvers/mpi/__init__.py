"""Data-parallel training. `world` holds the job together, `gradients` averages, and `ranks` joins them to a solver."""
