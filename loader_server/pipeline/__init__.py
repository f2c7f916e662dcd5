"""What a worker does with a chunk of keys: source, decode, transform, pack."""
