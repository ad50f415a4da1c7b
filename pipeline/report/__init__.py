"""The offline HTML gallery."""
