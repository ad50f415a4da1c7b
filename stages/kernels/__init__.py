"""Inner loops. They take arrays and numbers, and return arrays."""
