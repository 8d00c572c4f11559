"""Repairs to libraries inside a running process. They have no place on disk, so only the pre-flight makes them."""
