description: The 35 models of the plant-monitoring paper's Table 4, for Deep-Plant-Disease. Needs GPUs.
data: {image_size: 224}  # give the photos with --data
defaults:
  epochs: 30
  batch_size: 256
  optimizer: adamw
  lr: 0.0001
  min_lr: 0.000001
  schedule: cosine
  warmup: 0
  weight_decay: 0.0001
  label_smoothing: 0
stages:
  - train:
      name: teacher
      freeze: encoder
      sweep: {arch: [bioclip-2, plantclef-2024, dinov3-vit-l]}
  - distill:
      name: student
      augment: plant-monitoring
      temperature: 2
      soft_weight: 0.5
      divergence: reverse  # as the paper's equation 4 writes it
      feature_weight: 0
      views: 8
      control: true
      sweep:
        arch: [dinov3-convnext-t, dinov3-convnext-s, dinov3-vit-s, dinov3-vit-s-plus]
        pretrained: [false, true]
