"""The `pretrain` stage."""

from helpers import write_recipe, write_test_images

import plantcompress

RECIPE = """
data: {{path: {data}, image_size: 32, unlabeled: unlabeled}}
stages:
  - load: {{name: teacher, weights: {teacher}}}
  - pretrain:
      name: student
      arch: leafnet2-xs
      pretrained: false
      teacher: teacher
      views: 2
      sweep: {{epochs: [0, 6]}}
"""


def test_pretraining_improves_the_probe_of_a_random_network(run_directory, dataset_directory, tmp_path):
    write_test_images(tmp_path, ["unlabeled"], count=20)
    text = RECIPE.format(data=dataset_directory, teacher=run_directory / "models/teacher")
    report = plantcompress.run(write_recipe(tmp_path, text), out=tmp_path / "run")
    untrained, pretrained = report.select("student")
    assert report.data.unlabeled == 20
    assert pretrained.teacher == "teacher"
    assert pretrained.accuracy > untrained.accuracy + 0.1
