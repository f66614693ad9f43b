"""Reading and writing Caffe's files: prototxt, weights, blobs and solver state."""
