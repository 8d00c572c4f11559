"""Which releases go together, the one plan that gets an environment there, and running and undoing it."""
