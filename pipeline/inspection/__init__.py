"""Looking inside a store, finished or not."""
