def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: starts Ray or SLURM in network namespaces, and is slow")
