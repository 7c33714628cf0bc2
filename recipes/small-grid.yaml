description: The plant-monitoring paper's design with a small student and three seeds, for a few thousand photos on one core.
data: {image_size: 64}  # give the photos with --data
defaults:
  epochs: 30
  batch_size: 32
  optimizer: adamw
  lr: 0.002
  min_lr: 0.000001
  schedule: cosine
  warmup: 0
  weight_decay: 0.0001
  label_smoothing: 0
stages:
  - train:
      name: teacher
      freeze: encoder
      lr: 0.0003
      image_size: 96
      sweep: {arch: [dinov2-s, convnext_tiny.in12k_ft_in1k]}
  - distill:
      name: student
      arch: leafnet2-s
      freeze: none
      augment: plant-monitoring
      temperature: 2
      soft_weight: 0.5
      divergence: reverse  # as the paper's equation 4 writes it
      feature_weight: 0
      views: 4
      control: true
      sweep: {pretrained: [false, true], seed: [0, 1, 2]}
