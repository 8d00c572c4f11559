"""Look at what the user named: a model, an adapter or a script."""
