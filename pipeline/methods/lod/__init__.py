"""The default method: its stages, pictures, search queries and commands."""
