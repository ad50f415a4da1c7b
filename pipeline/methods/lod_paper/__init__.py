"""LOD as published: its stages, pictures and commands."""
