"""Declares every stored array, by subject."""
