"""Measurements, run by hand from `tests/` as `python -m benchmarks.NAME`. Each prints JSON last."""
