"""The `yolo` source."""
