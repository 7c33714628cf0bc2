"""The candidates that a search selects on a machine of a fixed speed, and its conclusions."""

import math

import pytest
from helpers import REPOSITORY_ROOT

import plantcompress
from plantcompress.formats.report import EpochMetrics
from plantcompress.model_search import search_space
from plantcompress.model_search.advice import advise_on_time, check_above_chance
from plantcompress.model_search.budget import ModelLimits, tighten_limits
from plantcompress.model_search.search_space import SearchSpace, TeacherChoice
from plantcompress.pipeline.cost_model import DatasetSize
from plantcompress.recipe.schema import CheckSpec
from plantcompress.training.throughput import EncodingSpeed


@pytest.fixture(autouse=True)
def fixed_throughput(monkeypatch):
    def compute_throughput(model):
        return 1000 * (64 / model.metadata.image_size) ** 2

    monkeypatch.setattr(search_space, "measure_training_throughput", compute_throughput)
    speed = EncodingSpeed(images_per_second=50, setup_seconds=0)
    monkeypatch.setattr(search_space, "estimate_encoding_speed", lambda model, image_count: speed)


@pytest.fixture
def result():
    return plantcompress.open_report(REPOSITORY_ROOT / "tests/stored/format-1").model("int8")


def create_search_space(train_count=1000, source_image_size=96, target="onnxruntime", **limits):
    size = DatasetSize(image_count=train_count * 5 // 4, train_count=train_count, classes=list("abc"))
    return SearchSpace(
        dataset_size=size, source_image_size=source_image_size, limits=ModelLimits(**limits), target=target
    )


@pytest.mark.parametrize(
    ("max_size", "target", "expected_names"),
    [
        (20_000, "onnxruntime", ["leafnet2-xs"]),
        (100_000, "onnxruntime", ["leafnet2-s"]),
        (250_000, "onnxruntime", ["leafnet2-s", "leafnet2-m"]),
        (1_000_000, "onnxruntime", ["leafnet2-m", "mobilenetv3_small"]),
        (1_000_000, "c", ["leafnet2-m"]),
    ],
)
def test_students_follow_the_size_limit_and_the_target(max_size, target, expected_names):
    space = create_search_space(source_image_size=64, target=target, max_size=max_size)
    assert [student.name for student in space.select_students(1000)] == expected_names


def test_input_size_is_limited_by_the_time_the_images_and_the_ram():
    assert create_search_space(max_size=30_000).select_students(1)[0].image_size == 64
    (largest,) = create_search_space(max_size=30_000).select_students(1000)
    assert largest.image_size == 96
    (limited,) = create_search_space(max_size=38_000, max_ram=largest.ram_bytes * 0.8).select_students(1000)[
        :1
    ]
    assert limited.image_size == 80


def test_short_time_reduces_the_epochs_before_the_network():
    (student,) = create_search_space(source_image_size=192, max_size=100_000).select_students(30)
    assert (student.arch, student.image_size) == ("leafnet2-s", 80)


def test_teacher_is_skipped_when_encoding_takes_too_long():
    space = create_search_space(train_count=30_000, source_image_size=112)
    assert space.select_teacher(space.create_candidate("leafnet2-s", 64), 100) is None


@pytest.mark.parametrize(
    ("arch", "expected"),
    [("leafnet2-s", TeacherChoice(168, 1)), ("mobilenetv3_small_100.lamb_in1k", TeacherChoice(140, 2))],
)
def test_teacher_views_follow_the_student(arch, expected):
    space = create_search_space(source_image_size=192)
    assert space.select_teacher(space.create_candidate(arch, 64), 100) == expected


def test_only_the_exceeded_limit_is_tightened(result):
    limits = ModelLimits(max_size=50_000)
    assert tighten_limits(limits, CheckSpec(max_size=result.size_bytes), result) is None
    tightened = tighten_limits(limits, CheckSpec(max_size=result.size_bytes // 2), result)
    assert 23_000 < tightened.max_size < 25_000
    assert tightened.max_gflops == math.inf


@pytest.mark.parametrize(("epoch_count", "should_help"), [(1, True), (80, False)])
def test_equal_accuracy_after_a_few_epochs_is_not_convergence(result, epoch_count, should_help):
    report = plantcompress.open_report(REPOSITORY_ROOT / "tests/stored/format-1")
    history = [EpochMetrics(loss=1, val_accuracy=None)] * epoch_count
    long_run = result.model_copy(update={"history": history})
    advice = advise_on_time(report, result, long_run, default_epochs=80, max_epochs=400)
    assert advice.startswith("More time would probably help") == should_help


def test_constant_prediction_is_near_chance_whatever_its_accuracy(result):
    assert check_above_chance(result) == []
    constant = result.model_copy(update={"accuracy": 0.94, "macro_recall": 0.5, "class_recall": [1.0, 0.0]})
    assert len(check_above_chance(constant)) == 1
