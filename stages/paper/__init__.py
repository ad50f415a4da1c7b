"""LOD as published (Vo, Sizikova, Schmid, Pérez and Ponce, NeurIPS 2021)."""
