"""The command line. A new subcommand is a module with a `command`, and one name in `main.py`."""
