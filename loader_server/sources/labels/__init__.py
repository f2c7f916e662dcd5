"""From class names and label columns to numbers."""
