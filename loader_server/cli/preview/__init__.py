"""`loader-server preview`: fetch one step's samples, find the images in them, and draw a sheet."""
