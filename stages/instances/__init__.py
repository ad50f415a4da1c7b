"""Finds the separate objects in one picture, before the collection says which of them matter."""
