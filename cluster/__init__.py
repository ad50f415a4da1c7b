"""Where tasks run. The only package that imports Dask."""
