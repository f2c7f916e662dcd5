"""The `tar` and `parquet` sources, which hold many images in each file."""
