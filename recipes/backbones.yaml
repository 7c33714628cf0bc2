description: Seven frozen pretrained backbones under one linear layer each, as DiseasedCNN's authors compared.
data: {path: plantvillage, image_size: 224}
stages:
  # The paper names only the first two, its winners.
  - train:
      name: probe
      freeze: encoder
      epochs: 20
      optimizer: adam
      lr: 0.0005
      schedule: exponential
      gamma: 0.9
      warmup: 0
      batch_size: 64
      weight_decay: 0
      label_smoothing: 0
      sweep:
        arch:
          - resnet50.a1_in1k
          - efficientnet_b0.ra_in1k
          - resnet18.a1_in1k
          - mobilenetv2_100.ra_in1k
          - mobilenetv3_small_100.lamb_in1k
          - mobilenetv4_conv_small.e2400_r224_in1k
          - vit_tiny_patch16_224.augreg_in21k_ft_in1k
