"""The public functions that start runs, and that check, clean or size a store."""
