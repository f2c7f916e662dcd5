"""`fields:`, which makes each sample of a manifest, tar, parquet or image_folder source a dict."""
