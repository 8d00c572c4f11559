"""Turn a model with its own code into one that transformers has built in."""
