"""Read and write a model's files, a few rows at a time."""
