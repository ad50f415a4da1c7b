"""LOD as published (Vo et al. 2021)."""
