"""`explain`: heat maps against known lesions, regions, label mistakes and the page."""

import shutil

import numpy as np
import onnx
import pytest
from helpers import REPOSITORY_ROOT
from PIL import Image

from plantcompress.data.synthetic import IMAGE_SIZE, draw_annotated_leaf, draw_leaf
from plantcompress.evaluation.explainer import Explainer
from plantcompress.evaluation.saliency import ClassActivationMapper, OcclusionMapper
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.pipeline.explanation import MAX_IMAGE_COUNT
from plantcompress.reporting.error_analysis import ScoredImages, find_label_mistakes
from plantcompress.reporting.predictions_csv import PredictionRow, read_prediction_rows

MODEL_FILE = REPOSITORY_ROOT / "tests/stored/format-1/models/int8/model.onnx"
DISEASES = ("rust", "blight", "leaf spot", "mildew", "mosaic")


@pytest.mark.parametrize(("input_size", "method_type"), [(64, OcclusionMapper), (96, ClassActivationMapper)])
def test_heat_is_higher_on_lesions(tmp_path, input_size, method_type):
    model = onnx.load(MODEL_FILE)
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[1:3]:
        dimension.dim_value = input_size
    del model.graph.value_info[:]
    onnx.save(model, tmp_path / "model.onnx")
    explainer = Explainer(tmp_path)
    assert isinstance(explainer.method, method_type)
    heat = []
    for seed, disease in enumerate(DISEASES * 3):
        image, mask = draw_annotated_leaf(disease, np.random.default_rng(seed))
        heat_map = explainer.compute_heat_map(image, explainer.session.classes.index(disease), image.size)
        heat.append((heat_map[mask].mean(), heat_map[~mask].mean()))
    lesion_heat, other_heat = np.mean(heat, axis=0)
    assert lesion_heat > 2 * other_heat


@pytest.mark.parametrize("position", [0, 1, 2])
def test_only_the_diseased_leaf_of_three_is_marked(tmp_path, position):
    rng = np.random.default_rng(position)
    image = Image.new("RGB", (3 * IMAGE_SIZE, IMAGE_SIZE))
    for index in range(3):
        image.paste(draw_leaf("rust" if index == position else "healthy", rng), (index * IMAGE_SIZE, 0))
    image.save(tmp_path / "leaves.png")
    explainer = Explainer(MODEL_FILE)
    healthy_index = explainer.session.classes.index("healthy")
    explanation = explainer.explain_regions(str(tmp_path / "leaves.png"), healthy_index)
    boxes = [region.box for region in explanation.regions if region.class_index != healthy_index]
    assert {3 * (left + right) // (2 * explanation.thumbnail.width) for left, _, right, _ in boxes} == {
        position
    }


def test_label_mistake_needs_a_stable_prediction_that_other_models_share(tmp_path):
    files = {}
    for name in ("rust", "mildew"):
        files[name] = str(tmp_path / f"{name}.png")
        draw_leaf(name, np.random.default_rng(0)).save(files[name])
    rows = [
        PredictionRow(path=name, split="val", label="blight", predicted="rust", confidence=1)
        for name in files
    ]
    explainer = Explainer(MODEL_FILE)
    assert find_label_mistakes(explainer, ScoredImages(rows, files)) == rows[:1]
    assert find_label_mistakes(explainer, ScoredImages(rows, files, [{"rust": "blight"}])) == []


def test_run_page_shows_the_most_confident_error(run_cli, run_directory, tmp_path):
    file = tmp_path / "errors.html"
    assert run_cli("explain", run_directory, "--out", file).exit_code == 0
    rows = read_prediction_rows(RunDirectory(run_directory).get_model_directory("int8").predictions_file)
    errors = [row for row in rows if row.label != row.predicted]
    page = file.read_text("utf-8")
    assert max(errors, key=lambda row: row.confidence).path in page
    assert page.count("data:image/jpeg") == 2 * page.count("<figure>") > 0


def test_table_that_repeats_a_file_is_scored(run_cli, tmp_path):
    draw_leaf("rust", np.random.default_rng(0)).save(tmp_path / "leaf.png")
    table_file = tmp_path / "labels.csv"
    table_file.write_text("path,label,split\nleaf.png,rust,test\nleaf.png,blight,test\n")
    file = tmp_path / "page.html"
    assert run_cli("explain", MODEL_FILE, "--data", table_file, "--out", file).exit_code == 0
    assert "leaf.png" in file.read_text("utf-8")


def test_image_page_escapes_names_and_replaces_only_itself(run_cli, tmp_path):
    image_file = tmp_path / "a&amp;b.png"
    draw_leaf("rust", np.random.default_rng(0)).save(image_file)
    file = tmp_path / "page.html"
    for _ in range(2):
        assert run_cli("explain", MODEL_FILE, image_file, "--out", file).exit_code == 0
    page = file.read_text("utf-8")
    assert "a&amp;amp;b.png" in page
    assert str(tmp_path) not in page
    file.write_text("<p>notes</p>")
    assert str(file) in run_cli("explain", MODEL_FILE, image_file, "--out", file).get_input_error()


def test_unknown_data_and_too_many_images_are_refused(run_cli, tmp_path):
    model_file = shutil.copy(MODEL_FILE, tmp_path)
    options = ["--out", tmp_path / "page.html"]
    assert "--data" in run_cli("explain", model_file, *options).get_input_error()
    images = ["leaf.jpg"] * (MAX_IMAGE_COUNT + 1)
    assert str(MAX_IMAGE_COUNT) in run_cli("explain", model_file, *images, *options).get_input_error()
