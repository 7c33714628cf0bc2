description: More accurate PlantVillage classifiers of 100 KB and 39 KB from random weights, with several times the training.
data: {path: plantvillage, image_size: 128}
defaults: {batch_size: 96}
# On the validation split, input size and 4-bit weights gain accuracy, and `augment: jpeg` cuts the narrow network's
# loss on JPEG files from 2.2 points to 0.4. These gain nothing: a fine-tuned MobileNetV3-Large teacher, 1x1 branches
# that fold into each 3x3, weight averaging, a wider start at 80 px, CutMix and heavier augmentation.
stages:
  - train:    {name: wide, arch: leafnet, epochs: 44}
  # `wide` slightly exceeds 25 million multiply-accumulates.
  - prune:    {name: trimmed, max_gflops: 0.05, round_to: 8, epochs: 2, lr: 0.0005, soft_weight: 0}
  - quantize: {name: small, max_size: 100KB}
  # 66.5 KB in int8 is 39 KB in 4 bits.
  - prune:    {name: narrow, from: wide, max_size: 66.5KB, round_to: 4, epochs: 26, lr: 0.008, soft_weight: 0.2}
  - train:    {name: hardened, from: narrow, augment: jpeg, epochs: 4, lr: 0.002}
  - quantize: {name: tiny, max_size: 39KB}
