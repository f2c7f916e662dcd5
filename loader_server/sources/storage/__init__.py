"""Listing and reading files, on a local disk or at a URL."""
