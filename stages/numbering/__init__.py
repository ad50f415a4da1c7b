"""Category ids that last: carried over by majority overlap, and never reused."""
