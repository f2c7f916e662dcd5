"""The `segmentation` source."""
