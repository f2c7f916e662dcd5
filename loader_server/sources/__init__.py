"""Where samples come from. A new source is a `SourceSpec` and one line in `table.py`."""
