"""What the `coco` and `yolo` sources share."""
