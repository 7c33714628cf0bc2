description: DiseasedCNN and its 390 KB student as published, then a control, a pruning sweep and int8.
data: {path: plantvillage, image_size: 224}
defaults:
  optimizer: adam
  lr: 0.0005
  schedule: exponential
  gamma: 0.9
  warmup: 0
  batch_size: 64
  label_smoothing: 0
  augment: diseasedcnn
  temperature: 4
  soft_weight: 0.3  # the paper's alpha of 0.7 weights the labels
  feature_weight: 0
  weight_decay: 0.00001
stages:
  - train:    {name: teacher, arch: diseasedcnn, freeze: encoder, epochs: 50, weight_decay: 0}
  - distill:  {name: student, arch: diseasedcnn-lite, epochs: 100, views: 4, control: true}
  - prune:    {name: pruned, teacher: teacher, epochs: 10, views: 4, sweep: {ratio: [0.25, 0.5]}}
  - quantize: {name: int8}
