"""Read a peft adapter, and match it to its base model."""
