"""Read the installed libraries' source, without running it."""
