"""The repairs, by the part of the work that they repair. Each module lists its own in `REPAIRS`."""
