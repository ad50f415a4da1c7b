"""Readers of other tools' labels and predictions."""
