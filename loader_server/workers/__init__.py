"""The worker processes, the fork server that they are forked from, and the server's side of both."""
