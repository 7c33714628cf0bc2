name: backbones
description: Seven frozen pretrained backbones under one linear layer each, as 
  DiseasedCNN's authors compared.
seed: 0
target: onnxruntime
data:
  path: ../../data/plantvillage
  image_size: 64
  split_seed: 0
  columns: {}
  keep_duplicates: false
  extra_tests: {}
  credit: 'PlantVillage-34, a subset of PlantVillage: Hughes and Salathé 2015; Mohanty,
    Hughes and Salathé 2016. CC BY-SA 3.0.'
stages:
- train:
    name: probe
    freeze: encoder
    epochs: 20
    optimizer: adam
    lr: 0.0005
    schedule: exponential
    gamma: 0.9
    warmup: 0.0
    batch_size: 64
    weight_decay: 0.0
    label_smoothing: 0.0
    sweep:
      arch:
      - resnet50.a1_in1k
      - efficientnet_b0.ra_in1k
      - resnet18.a1_in1k
      - mobilenetv2_100.ra_in1k
      - mobilenetv3_small_100.lamb_in1k
      - mobilenetv4_conv_small.e2400_r224_in1k
      - vit_tiny_patch16_224.augreg_in21k_ft_in1k
    augment: none
    scoring: auto
    min_lr: 0.0
    balance: auto
    device: auto
    precision: auto
    pretrained: true
