"""Plan a change of packages, run it, and undo it."""
