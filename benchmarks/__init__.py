"""Benchmarks of loader-server beside other loaders. See README.md in this folder."""
