"""Run a model whose weights stay on disk."""
