"""The default method's kernels."""
