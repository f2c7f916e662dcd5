"""From an image file's bytes to upright RGB pixels."""
