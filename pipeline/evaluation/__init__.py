"""Scores any tool's boxes against ground truth. `docs/evaluate.md` states the rules."""
