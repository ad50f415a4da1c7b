"""LOD as published: its stages, pictures, search queries and commands."""
