"""Finds the objects that are most like a given one."""
