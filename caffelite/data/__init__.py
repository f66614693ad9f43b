"""Reading and writing data sets: databases, HDF5 files, images and their lists."""
