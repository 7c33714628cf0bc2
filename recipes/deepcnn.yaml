description: The apple-leaf baseline that DiseasedCNN-Lite starts from, on PlantVillage's four apple classes.
data:
  path: plantvillage
  image_size: 224
  classes: [Apple___Apple_scab, Apple___Black_rot, Apple___Cedar_apple_rust, Apple___healthy]
stages:
  # The paper gives the epochs and the augmentations. The optimizer is that of its other models.
  - train:
      name: deepcnn
      arch: deepcnn
      epochs: 250
      augment: deepcnn
      optimizer: adam
      lr: 0.0005
      schedule: exponential
      gamma: 0.9
      warmup: 0
      batch_size: 32
      weight_decay: 0
      label_smoothing: 0
