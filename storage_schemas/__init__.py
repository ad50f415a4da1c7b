"""What a store holds, and how it is read and written."""
