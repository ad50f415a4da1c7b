"""The instance head, which turns the backbone's patch tokens into instance masks."""
