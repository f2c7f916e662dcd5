"""The built-in transforms. A new one is a `Transform` and one line in `table.py`."""
