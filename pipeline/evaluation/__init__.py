"""Scores any tool's boxes against ground truth. `docs/evaluation.md` states the rules."""
