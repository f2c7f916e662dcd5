"""The loader processes, the template that they are forked from, and the front's side of both."""
