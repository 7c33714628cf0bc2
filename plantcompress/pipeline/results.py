"""Evaluate and benchmark built models, and compare each with its teacher and its control."""

import json
import platform
from collections.abc import Mapping

import numpy as np

from plantcompress.cache import compute_digest, get_or_compute_text, hash_file
from plantcompress.data.dataset import Dataset
from plantcompress.evaluation.benchmark import measure_speed
from plantcompress.evaluation.class_collapse import find_collapsed_classes
from plantcompress.evaluation.evaluator import (
    Evaluation,
    SessionFactory,
    compute_feature_embedding,
    evaluate_model_file,
    hash_evaluation_code,
)
from plantcompress.evaluation.machine import describe_machine
from plantcompress.evaluation.statistics import compute_two_sided_p_value, compute_wilson_interval
from plantcompress.formats.bitset import BoolArray, decode_bitset
from plantcompress.formats.report import AccuracyGain, MachineInfo, ModelIdentity, ModelResult, SpeedMetrics
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import InferenceSession
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.graph import Node
from plantcompress.pipeline.leakage import list_lineage_notes
from plantcompress.recipe.config import NetworkConfig, TrainConfig
from plantcompress.recipe.schema import PruneSpec, TrainingSpec
from plantcompress.reporting.study import select_compared_models


def collect_results(
    models: Mapping[str, CachedModel], dataset: Dataset, extra_test_sets: Mapping[str, Dataset]
) -> tuple[list[ModelResult], MachineInfo]:
    """Return the report entry of each of `models`, keyed by node name, and the machine that timed them."""
    evaluations = {
        name: evaluate_cached_model(model, dataset, extra_test_sets) for name, model in models.items()
    }
    speeds, machine = _benchmark_models(list(models.values()))
    test_count = len(dataset.split_indices["test"])
    held_out_labels = dataset.labels[
        np.concatenate([dataset.split_indices["val"], dataset.split_indices["test"]])
    ]

    nodes = [model.node for model in models.values()]
    results = []
    for model, speed in zip(models.values(), speeds, strict=True):
        node = model.node
        evaluation = evaluations[node.name]
        result = _create_result(model, evaluation, speed)
        result.notes += list_lineage_notes(node, dataset)
        reference_node = node.teacher or node.parent
        if reference_node:
            reference_predictions = evaluations[reference_node.name].predicted
            result.teacher_agreement = float(np.equal(evaluation.predicted, reference_predictions).mean())
        ancestor = _find_collapse_reference(node, nodes)
        if ancestor is not None:
            result.collapsed_classes = find_collapsed_classes(
                _read_held_out_correct(models[ancestor.name], evaluations[ancestor.name], test_count),
                _read_held_out_correct(model, evaluation, test_count),
                held_out_labels,
                dataset.classes,
            )
        if node.control and node.control.name in evaluations:
            result.control = node.control.name
            result.gain_over_control = _compute_gain(evaluation, evaluations[node.control.name], test_count)
        results.append(result)

    for result in select_compared_models(results).values():
        onnx_file = models[result.name].directory.onnx_file
        result.embedding = compute_feature_embedding(onnx_file, dataset, result.image_size)
    return results, machine


def _find_collapse_reference(node: Node, nodes: list[Node]) -> Node | None:
    """Return the ancestor whose classes `node` must keep, or None if it is not checked."""
    if not isinstance(node.spec, TrainingSpec) or node.spec.allow_collapse or _is_trained_later(node, nodes):
        return None
    ancestor = node.parent
    while ancestor is not None and _is_trained_later(ancestor, nodes):
        ancestor = ancestor.parent
    return ancestor


def _is_trained_later(node: Node, nodes: list[Node]) -> bool:
    """Return whether `node` is pruned without fine-tuning, which a `train` or `distill` stage then does."""
    if not isinstance(node.spec, PruneSpec) or node.spec.epochs != 0:
        return False
    return any(other.parent is node and other.kind in ("train", "distill") for other in nodes)


def evaluate_cached_model(
    model: CachedModel, dataset: Dataset, extra_test_sets: Mapping[str, Dataset]
) -> Evaluation:
    """Evaluate `model` on the test splits, in the runtime that its stage used for validation."""

    def create_torch_session() -> InferenceSession:
        from plantcompress.models.serialization import load_model
        from plantcompress.training.torch_session import TorchSession

        return TorchSession(load_model(model.directory.path, model.factory), model.config.device)

    session_factory = _create_target_factory(model)
    if session_factory is None and model.read_record().scored_in != "onnxruntime":
        session_factory = SessionFactory("torch", create_torch_session)
    return evaluate_model_file(
        model.directory.onnx_file,
        model.node.name,
        dataset,
        extra_datasets=extra_test_sets,
        session_factory=session_factory,
        include_val=True,
        reduce_sample=model.node.kind != "quantize",
    )


def _create_target_factory(model: CachedModel) -> SessionFactory | None:
    """Return the factory that runs the deployed file of `model`, or None if that is its ONNX file."""
    if not model.target.is_full_integer:
        return None
    # Imported here so that a cached run without a target does not import onnx.
    from plantcompress.evaluation.session_factories import create_session_factory

    return create_session_factory(model.target.runtime, model.directory.onnx_file)


def _create_result(model: CachedModel, evaluation: Evaluation, speed: SpeedMetrics) -> ModelResult:
    metadata = model.directory.read_metadata()
    onnx_path = RunDirectory.get_relative_model_path(model.node.name)
    identity = ModelIdentity.model_validate(
        model.node.summarize() | {"file": onnx_path, "arch": metadata.arch, "licences": metadata.licences}
    )
    if model.target.file_names:
        identity.target_file = RunDirectory.get_relative_model_path(
            model.node.name, model.target.file_names[0]
        )
    if isinstance(model.config, NetworkConfig):
        identity.pretrained = model.config.pretrained
    if isinstance(model.config, TrainConfig):
        identity.frozen = model.config.freeze == "encoder"

    record = model.read_record()
    record.notes.extend(evaluation.list_notes())
    result = ModelResult(
        **dict(identity), **dict(evaluation.cost), **dict(evaluation.metrics), **dict(speed), **dict(record)
    )
    result.calibration_temperature = metadata.calibration_temperature
    result.val_accuracy = model.read_val_accuracy()
    result.val_interval = compute_wilson_interval(model.read_val_correct())
    return result


def _read_held_out_correct(model: CachedModel, evaluation: Evaluation, test_count: int) -> BoolArray:
    """Return whether `model` is correct on each validation image, and then on each test image."""
    return np.concatenate([model.read_val_correct(), decode_bitset(evaluation.metrics.correct, test_count)])


def _compute_gain(student: Evaluation, control: Evaluation, test_count: int) -> AccuracyGain:
    """Return the student's test accuracy minus its control's, with a two-sided McNemar's test."""
    student_correct = decode_bitset(student.metrics.correct, test_count)
    control_correct = decode_bitset(control.metrics.correct, test_count)
    return AccuracyGain(
        accuracy=float(student_correct.mean() - control_correct.mean()),
        p_value=compute_two_sided_p_value(student_correct, control_correct),
    )


def _benchmark_models(models: list[CachedModel]) -> tuple[list[SpeedMetrics], MachineInfo]:
    """Benchmark the deployed files. Their timings are interleaved, so they share one cache entry."""
    files = [model.directory.onnx_file for model in models]
    factories = [_create_target_factory(model) for model in models]

    def benchmark_as_json() -> str:
        sessions = [
            factory.create() if factory else OnnxRuntimeSession(file)
            for file, factory in zip(files, factories, strict=True)
        ]
        speeds = measure_speed(sessions)
        machine = describe_machine(threads=1, runtime=sessions[0].runtime)
        return json.dumps([[speed.model_dump() for speed in speeds], machine.model_dump()])

    cache_key = compute_digest(
        [hash_file(file) for file in files],
        [factory and factory.name for factory in factories],
        platform.uname(),
        hash_evaluation_code(),
    )
    speeds, machine = json.loads(get_or_compute_text("timings", cache_key, benchmark_as_json))
    return [SpeedMetrics(**speed) for speed in speeds], MachineInfo(**machine)
