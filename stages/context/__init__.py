"""Context prediction (Doersch, Gupta and Efros, ECCV 2014). docs/context.md explains it."""
