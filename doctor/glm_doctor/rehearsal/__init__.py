"""The whole job on a tiny twin of a model. `host` and `twin_folder` run here, the rest in the user's Python."""
