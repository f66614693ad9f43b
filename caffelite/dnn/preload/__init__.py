"""`python -m caffelite.dnn` puts this folder on the path, so that Python runs the module in it at its start."""
