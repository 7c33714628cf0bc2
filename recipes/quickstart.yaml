description: Distill, prune and quantize the packaged backbones on synthetic leaves, offline, in about a minute.
data: {path: synthetic-field, image_size: 64}
defaults: {precision: float32}  # so that a CPU with bfloat16 trains as any other does
stages:
  - train:    {name: teacher, arch: leafnet2-s, image_size: 96, epochs: 12}
  - distill:  {name: student, arch: leafnet2-xs, epochs: 12, control: true}
  - prune:    {name: pruned, teacher: teacher, ratio: 0.25, epochs: 6}
  - quantize: {name: int8, max_drop: 5%}
