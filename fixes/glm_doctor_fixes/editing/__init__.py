"""Search and change Python, JSON and YAML in memory, keeping the rest of each file as it is."""
