"""Context prediction's kernels."""
