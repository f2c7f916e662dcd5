"""Stand-ins that make the library calls in the user's own Dataset faster, in workers alone."""
