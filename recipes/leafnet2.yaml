description: Pretrain the three leafnet2 backbones from random weights, as their model card describes.
# Give PlantVillage's training sample with --data, and the corpus with --set data.unlabeled=DIRECTORY.
data: {image_size: 96}
defaults: {pretrained: false, batch_size: 96, warmup: 0.02, weight_decay: 0.02}
stages:
  - pretrain: {name: xs, arch: leafnet2-xs, epochs: 26, lr: 0.01}
  - pretrain: {name: s-96px, arch: leafnet2-s, epochs: 26, lr: 0.01}
  - pretrain: {name: s, from: s-96px, image_size: 112, epochs: 33, lr: 0.007, pretrained: null}
  - pretrain: {name: m-96px, arch: leafnet2-m, epochs: 12, lr: 0.008}
  - pretrain: {name: m, from: m-96px, image_size: 112, epochs: 7, lr: 0.006, pretrained: null}
