"""What a loader does with a chunk of keys: source, decode, transform, pack."""
