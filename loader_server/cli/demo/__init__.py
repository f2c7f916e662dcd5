"""`loader-server demo`: made-up pictures, and small models that learn them from one server."""
