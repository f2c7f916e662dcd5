# PHOTOS names a folder with a subfolder for each class, which every serving node can read.
datasets:
  train:
    source: {type: image_folder, root: "${PHOTOS}"}
    transforms:
      - RandomResizedCrop: {size: 224}
      - RandomHorizontalFlip
      - Normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
