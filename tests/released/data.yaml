# Every source type, as release 5c72f6d read it. states.json was recorded from this file, so do not edit it.
# Crops, flips and padding only copy pixels, which makes them exact on any CPU and with any library version.
workers: 2
datasets:
  image_folder:
    source: {type: image_folder, root: photos}
    transforms: &exact
      - Pad: {padding: 2, fill: 7}
      - RandomCrop: {size: 12}
      - RandomHorizontalFlip
      - RandomVerticalFlip
  manifest:
    source: {type: manifest, path: list.csv}
    transforms: *exact
  tar:
    source: {type: tar, shards: "shard-{0..1}.tar"}
    transforms: *exact
  parquet:
    source: {type: parquet, files: rows.parquet}
    transforms: *exact
  segmentation:
    source: {type: segmentation, images: photos, masks: masks}
    transforms: *exact
  coco:
    source: {type: coco, images: photos, annotations: instances.json}
    transforms: *exact
  python:
    source: {type: python, factory: "released_dataset:Ramps", kwargs: {size: 24}}
