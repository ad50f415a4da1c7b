"""Finds near-duplicate images from thumbnails: candidate pairs, verification and grouping."""
