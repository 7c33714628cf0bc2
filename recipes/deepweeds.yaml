description: Fine-tune, prune and quantize a classifier of 250 KB for all of DeepWeeds, in 90 minutes on one core.
data: {image_size: 176, fold: 0}  # --data is the directory of images/ and labels/
# Half of the photos are `Negative`, and published results are plain accuracy.
defaults: {balance: none}
# The alternative of the same size, the whole network with 4-bit weights, loses 13 points of validation accuracy.
stages:
  - train:    {name: tuned, arch: leafnet2-m, freeze: stem, epochs: 2}
  # Pruning early makes the long stage faster.
  - prune:    {name: pruned, max_size: 250KB, scope: global, round_to: 8, epochs: 2}
  - train:    {name: trained, from: pruned, freeze: stem, epochs: 40}
  - quantize: {name: best, max_size: 250KB}
