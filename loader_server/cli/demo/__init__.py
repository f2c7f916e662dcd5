"""`loader-server demo`: made-up images, and small models that learn them from one server."""
