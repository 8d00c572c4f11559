"""Look at the machine and the user's Python, without importing a library."""
