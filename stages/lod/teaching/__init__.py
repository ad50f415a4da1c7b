"""The stages that learn from the user's labels. Without labels, they change nothing."""
