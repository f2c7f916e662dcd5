"""Keeping decoding work. No cache changes a byte of any sample."""
