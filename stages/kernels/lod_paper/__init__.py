"""The kernels of LOD as published."""
