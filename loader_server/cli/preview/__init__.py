"""`loader-server preview`: fetch one step's samples, find the pictures in them, and draw a sheet."""
