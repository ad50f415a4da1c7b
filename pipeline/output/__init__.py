"""Writes output files and folders atomically, and never overwrites what findling did not write."""
