"""Clusters objects into categories, whose ids last from run to run."""
