"""Runs findling as a DaskJob of the Dask operator."""
