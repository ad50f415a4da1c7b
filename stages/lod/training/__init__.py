"""Trains the instance head without labels, by copy-paste and self-training."""
