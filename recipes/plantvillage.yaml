description: Distill, prune and quantize classifiers of 100 KB and 39 KB for PlantVillage, in 25 minutes on two cores.
data: {path: plantvillage, image_size: 128}
# `max_seconds` ends each stage, so a faster machine completes more epochs.
defaults: {epochs: 60}
stages:
  - train:    {name: teacher, arch: leafnet2-m, freeze: stem, max_seconds: 290}
  - distill:  {name: student, arch: leafnet2-s, freeze: stem, max_seconds: 500}
  - quantize: {name: small, max_size: 100KB}
  # With 4-bit weights, this size becomes 39 KB.
  - prune:    {name: pruned, from: student, teacher: teacher, max_size: 59KB, scope: global, round_to: 8, augment: transfer, lr: 0.006, max_seconds: 400}
  - quantize: {name: tiny, max_size: 39KB}
