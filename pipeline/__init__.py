"""What users call, and the order of work."""
