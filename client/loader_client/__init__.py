"""The trainer's side of loader-server."""

from loader_client.dataset import RemoteDataset
from loader_client.errors import LoaderError, LoaderTimeout, SampleError

__all__ = ["LoaderError", "LoaderTimeout", "RemoteDataset", "SampleError"]
