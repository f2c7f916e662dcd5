"""Masks and boxes: how they are read, and how they follow an image's geometry."""
