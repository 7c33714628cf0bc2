name: small-grid
description: The plant-monitoring paper's design with a small student and three 
  seeds, for a few thousand photos on one core.
seed: 0
target: onnxruntime
data:
  path: ../../data/plantdoc
  image_size: 64
  split_seed: 0
  columns: {}
  keep_duplicates: false
  extra_tests: {}
  credit: 'PlantDoc: Singh, Jain, Jain, Kayal, Kumawat and Batra 2020. CC BY 4.0.'
stages:
- train:
    name: teacher
    epochs: 30
    batch_size: 32
    optimizer: adamw
    lr: 0.0003
    min_lr: 1e-06
    schedule: cosine
    warmup: 0.0
    weight_decay: 0.0001
    label_smoothing: 0.0
    freeze: encoder
    image_size: 96
    sweep: {}
    arch: dinov2-s
    scoring: auto
    gamma: 0.9
    augment: none
    balance: auto
    device: auto
    precision: auto
    pretrained: true
- distill:
    name: student
    epochs: 13
    batch_size: 32
    optimizer: adamw
    lr: 0.002
    min_lr: 1e-06
    schedule: cosine
    warmup: 0.0
    weight_decay: 0.0001
    label_smoothing: 0.0
    arch: leafnet2-s
    freeze: none
    augment: plant-monitoring
    temperature: 2.0
    soft_weight: 0.5
    divergence: reverse
    feature_weight: 0.0
    views: 4
    control: true
    sweep:
      pretrained:
      - false
      - true
      seed:
      - 0
      - 1
      - 2
    scoring: auto
    gamma: 0.9
    balance: auto
    device: auto
    precision: auto
