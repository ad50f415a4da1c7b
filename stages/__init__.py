"""The steps of each method. A stage knows arrays and the store, never the cluster."""
