"""The default method: an instance head proposes objects at the right scale, and LOD ranks them."""
