"""Near-duplicate images, for every method: thumbnails, candidate pairs, and their check."""
