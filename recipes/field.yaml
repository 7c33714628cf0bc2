description: A classifier of 2 MB for a few thousand field photos, taught by DINOv2.
data: {image_size: 192}  # give the photos with --data
# On PlantDoc's validation split, 192 px gains a point over 160 px. These gain nothing: a DINOv2-B teacher, the DIST
# loss, matching the teacher's patch tokens, and Muon.
stages:
  - train:    {name: teacher, arch: dinov2-s, freeze: encoder, image_size: 168}
  # The student is cut to size before it meets the teacher, so that its control never does.
  - train:    {name: backbone, arch: mobilenetv3_large_100.ra_in1k, freeze: encoder}
  - prune:    {name: slim, max_size: 2MB, scope: global, epochs: 0}
  - distill:  {name: student, from: slim, teacher: teacher, epochs: 16, lr: 0.0005, views: 6, soft_weight: 0.7, control: true}
  - quantize: {name: best}
