"""One run of a store as readers see it: its tables, objects, names and pictures."""
