"""The built-in steps. A new one is a `Step` and one line in `table.py`."""
