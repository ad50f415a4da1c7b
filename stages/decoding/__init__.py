"""Decodes image files into upright 8-bit RGB images."""
