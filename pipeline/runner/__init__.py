"""Runs any method's stages: fingerprints, resuming, retries and progress, written once."""
