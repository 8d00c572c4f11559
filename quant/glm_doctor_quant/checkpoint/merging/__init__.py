"""Put an adapter into a model's weights."""
