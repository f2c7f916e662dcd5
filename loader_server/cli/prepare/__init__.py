"""`loader-server prepare`."""
