"""The `coco` source."""
