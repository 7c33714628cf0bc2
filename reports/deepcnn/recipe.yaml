name: deepcnn
description: The apple-leaf baseline that DiseasedCNN-Lite starts from, on 
  PlantVillage's four apple classes.
seed: 0
target: onnxruntime
data:
  path: ../../data/plantvillage
  image_size: 96
  split_seed: 0
  classes:
  - Apple___Apple_scab
  - Apple___Black_rot
  - Apple___Cedar_apple_rust
  - Apple___healthy
  columns: {}
  keep_duplicates: false
  extra_tests: {}
  credit: 'PlantVillage-34, a subset of PlantVillage: Hughes and Salathé 2015; Mohanty,
    Hughes and Salathé 2016. CC BY-SA 3.0.'
stages:
- train:
    name: deepcnn
    arch: deepcnn
    epochs: 25
    augment: deepcnn
    optimizer: adam
    lr: 0.0005
    schedule: exponential
    gamma: 0.9
    warmup: 0.0
    batch_size: 32
    weight_decay: 0.0
    label_smoothing: 0.0
    scoring: auto
    min_lr: 0.0
    balance: auto
    device: auto
    precision: auto
    pretrained: false
    freeze: none
