"""Commands that check, clean, size or demonstrate a store."""
