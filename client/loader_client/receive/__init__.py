"""Getting samples from the servers, on a background thread."""
