"""`loader-server check`."""
