"""Bytes on disk or in object storage: atomic writes, retries, chunks and the lease."""
