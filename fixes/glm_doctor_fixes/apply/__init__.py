"""Carry a plan out: in place with a journal, in a copy, or in a staging folder for the pre-flight."""
