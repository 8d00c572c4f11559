"""A model folder's files, handled without building the model.

Other packages import two modules: `reading`, which needs no torch, and `writing`, which does.
"""
