"""The Python interface to a finished store, which `findling.open` returns."""
