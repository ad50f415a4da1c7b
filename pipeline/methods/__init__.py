"""One folder for each method. `registry.py`, one level up, lists them."""
