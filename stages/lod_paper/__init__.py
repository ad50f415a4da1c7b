"""The stages of Large-Scale Unsupervised Object Discovery (LOD; Vo et al., NeurIPS 2021)."""
