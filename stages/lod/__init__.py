"""LOD: discovery as ranking on a graph of region matches."""
