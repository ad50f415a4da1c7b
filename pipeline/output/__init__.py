"""Writes the user's files and folders: whole or not at all, and never over someone else's."""
