def pytest_configure(config):
    config.addinivalue_line("markers", "frameworks: trains with Lightning, Accelerate or Transformers")
