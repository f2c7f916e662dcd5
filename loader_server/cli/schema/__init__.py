"""`loader-server schema`."""
