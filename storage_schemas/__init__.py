"""The store's layout and array schemas, and the code that reads and writes them."""
