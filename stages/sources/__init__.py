"""Lists the files of a source, and fetches their bytes."""
