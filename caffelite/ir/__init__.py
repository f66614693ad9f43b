"""What layers record: tensors, formulas and operations, as plain data that any back end can compile."""
