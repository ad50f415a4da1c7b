"""Gives each file an image id, and reads the images in blocks."""
