name: small-grid
description: The plant-monitoring paper's design with 14 small models, for two 
  cores and a few thousand photos.
seed: 0
data:
  path: ../../data/deepweeds
  image_size: 96
  split_seed: 0
  columns: {}
  keep_duplicates: false
  extra_tests: {}
  credit: 'DeepWeeds: Olsen et al. 2019. CC BY 4.0.'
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
    image_size: 128
    sweep:
      arch:
      - dinov2-s
      - convnext_tiny.in12k_ft_in1k
    scoring: auto
    gamma: 0.9
    augment: none
    device: auto
    precision: auto
    pretrained: true
- distill:
    name: student
    epochs: 5
    batch_size: 32
    optimizer: adamw
    lr: 0.0003
    min_lr: 1e-06
    schedule: cosine
    warmup: 0.0
    weight_decay: 0.0001
    label_smoothing: 0.0
    augment: plant-monitoring
    temperature: 2.0
    soft_weight: 0.5
    divergence: reverse
    feature_weight: 0.0
    views: 2
    control: true
    sweep:
      arch:
      - mobilenetv3_small_100.lamb_in1k
      - vit_tiny_patch16_224.augreg_in21k_ft_in1k
      pretrained:
      - false
      - true
    scoring: auto
    gamma: 0.9
    device: auto
    precision: auto
    freeze: none
