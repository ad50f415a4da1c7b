"""Writes found objects in the formats that other tools read."""
