"""Context prediction: its stages, pictures, search queries and commands."""
