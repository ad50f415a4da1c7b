"""The kNN graph of images, the graph of matches as row blocks, and its ranking."""
