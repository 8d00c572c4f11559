"""Failures of a model or an adapter: its files, its code, and what is done with it."""
