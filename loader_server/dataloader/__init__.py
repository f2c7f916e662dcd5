"""`loader_server.DataLoader` and `loader_server.install()`.

torch's own iterator runs in the trainer, and torch's own loop in each worker, so order, seeds and errors are
torch's. What lies between them is replaced: their queues and processes become a server and its pool.
"""
