"""Finding objects that are like a given one, and images that are copies."""
