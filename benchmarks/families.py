"""Measure int8 quantization and pruning on every model family, and compare with three other quantizers.

    python benchmarks/families.py PLANTDOC DEEPWEEDS --work DIR

Fine-tuned models and quantized files are kept in DIR and reused. Every invocation evaluates and times all
files of a family together.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peers import PEER_QUANTIZERS
from stage_configs import resolve_stage_config

from plantcompress.console import configure_logging, suppress_library_output
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.errors import get_first_line
from plantcompress.evaluation.benchmark import benchmark_interleaved
from plantcompress.evaluation.metrics import predict_dataset
from plantcompress.export.onnx_export import export_onnx
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.serialization import load_model, save_model
from plantcompress.recipe.config import PruneConfig, QuantizeConfig, TrainConfig
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.reporting.number_formats import format_milliseconds, format_size
from plantcompress.stages.context import CALIBRATION_SAMPLE_COUNT, StageContext
from plantcompress.stages.prune import run_prune_stage
from plantcompress.stages.quantize import run_quantize_stage
from plantcompress.stages.train import run_train_stage
from plantcompress.training.device import configure_allocator

IMAGE_SIZE = 128


@dataclass(frozen=True)
class Family:
    arch: str
    sample_budget: int
    """The number of training samples, summed over all epochs."""
    image_size: int = IMAGE_SIZE


FAMILIES = {
    "leafnet": Family("leafnet", sample_budget=40_000),
    "leafnet2-s": Family("leafnet2-s", sample_budget=8000),
    "LeakyReLU CNN": Family("diseasedcnn-lite", sample_budget=25_000),
    "ResNet-18": Family("resnet18.a1_in1k", sample_budget=5000),
    "MobileNetV2": Family("mobilenetv2_100.ra_in1k", sample_budget=4000),
    "MobileNetV3-S": Family("mobilenetv3_small_100.lamb_in1k", sample_budget=8000),
    "MobileNetV4-S": Family("mobilenetv4_conv_small.e2400_r224_in1k", sample_budget=4000),
    "EfficientNet-B0": Family("efficientnet_b0.ra_in1k", sample_budget=2500),
    "ConvNeXt-T": Family("convnext_tiny.in12k_ft_in1k", sample_budget=1000),
    "ViT-S": Family("vit_small_patch16_224.augreg_in21k_ft_in1k", sample_budget=1000),
    # The image size must be a multiple of the patch size, 14.
    "DINOv2-S": Family("vit_small_patch14_dinov2.lvd142m", sample_budget=1000, image_size=126),
}


@dataclass(frozen=True, kw_only=True)
class QualityResult:
    accuracy: float
    agreement: float
    """The fraction of test predictions that equal the float model's."""


@dataclass(frozen=True, kw_only=True)
class FileResult:
    size_bytes: int
    latency_ms: float


@dataclass(frozen=True, kw_only=True)
class FamilyResult:
    """Results by variant name. A quantizer that failed has no entry, and "pruned" has no `quality` entry."""

    files: dict[str, FileResult]
    quality: dict[str, QualityResult]


def list_quantizer_names(use_peers: bool) -> list[str]:
    return ["plantcompress", *PEER_QUANTIZERS] if use_peers else ["plantcompress"]


def build_plantcompress_models(dataset: Dataset, family_name: str, directory: Path) -> dict[str, Path]:
    """Train, quantize and prune with default settings, and return the ONNX files by variant name.

    The stages are called directly, which skips the report of each model.
    """
    family = FAMILIES[family_name]
    train_count = len(dataset.split_indices["train"])
    epochs = max(1, round(family.sample_budget / train_count))
    train_stage: dict[str, Any] = {
        "train": {"arch": family.arch, "epochs": epochs, "image_size": family.image_size}
    }
    train_config = resolve_stage_config([train_stage], TrainConfig, train_count)
    quantize_config = resolve_stage_config([train_stage, {"quantize": {}}], QuantizeConfig, train_count)
    prune_config = resolve_stage_config([train_stage, {"prune": {"epochs": 0}}], PruneConfig, train_count)

    float_directory = directory / "float"
    float_directory.mkdir(parents=True, exist_ok=True)
    files = {
        "float": float_directory / "model.onnx",
        "plantcompress": directory / "plantcompress.onnx",
        "pruned": directory / "pruned.onnx",
    }
    context = StageContext(name=family_name, dataset=dataset, checkpoint_directory=directory)
    torch.manual_seed(0)
    if not files["float"].exists():
        model = run_train_stage(train_config, context).model
        save_model(model, float_directory)
        files["float"].write_bytes(export_onnx(model).SerializeToString())

    if not (files["plantcompress"].exists() and files["pruned"].exists()):
        val_images = dataset.get_eval_images("val", family.image_size)
        predicted = predict_dataset(OnnxRuntimeSession(files["float"]), val_images, family_name).predicted
        val_correct = predicted == val_images.labels
        context = replace(context, parent=load_model(float_directory), parent_val_correct=val_correct)
        quantized = run_quantize_stage(quantize_config, context)
        exported = quantized.exported or context.export_and_validate(quantized.model, quantize_config)
        files["plantcompress"].write_bytes(exported.content)
        pruned_model = run_prune_stage(prune_config, context).model
        files["pruned"].write_bytes(export_onnx(pruned_model).SerializeToString())
    return files


def build_peer_models(dataset: Dataset, family: Family, directory: Path) -> dict[str, Path]:
    """Quantize the float model with each peer, and return the ONNX files of those that succeed, by name."""
    calibration_subset = dataset.get_eval_images("train", family.image_size).sample(CALIBRATION_SAMPLE_COUNT)
    calibration_images = calibration_subset.read_images(slice(None))
    files = {}
    for name, quantize_model in PEER_QUANTIZERS.items():
        model_file = directory / f"{name}.onnx"
        status_file = directory / f"{name}.json"
        if not status_file.exists():
            status = {}
            try:
                quantize_model(directory / "float", calibration_images, model_file)
                OnnxRuntimeSession(model_file).compute_logits(calibration_images[:4])
            except ModuleNotFoundError:
                raise
            except Exception as error:  # A peer's failure is a benchmark result.
                status["error"] = get_first_line(error)
            status_file.write_text(json.dumps(status))
        if "error" not in json.loads(status_file.read_text()):
            files[name] = model_file
    return files


def evaluate_models(files: dict[str, Path], dataset: Dataset, family: Family) -> FamilyResult:
    """Time all `files` together and evaluate them on the test split. The pruned model is only timed."""
    sessions = {name: OnnxRuntimeSession(file) for name, file in files.items()}
    timings = benchmark_interleaved(list(sessions.values()))
    file_results = {
        name: FileResult(size_bytes=file.stat().st_size, latency_ms=timing.latency_ms)
        for (name, file), timing in zip(files.items(), timings, strict=True)
    }

    test_images = dataset.get_eval_images("test", family.image_size)
    predictions = {
        name: predict_dataset(session, test_images, name).predicted
        for name, session in sessions.items()
        if name != "pruned"
    }
    quality_results = {
        name: QualityResult(
            accuracy=float((predicted == test_images.labels).mean()),
            agreement=float((predicted == predictions["float"]).mean()),
        )
        for name, predicted in predictions.items()
    }
    return FamilyResult(files=file_results, quality=quality_results)


def format_accuracy(result: FamilyResult, name: str) -> str:
    float_accuracy = result.quality["float"].accuracy
    if name == "float":
        return f"{float_accuracy:.1%}"
    return f"{100 * (result.quality[name].accuracy - float_accuracy):+.1f}"


def format_agreement(result: FamilyResult, name: str) -> str:
    return f"{result.quality[name].agreement:.0%}"


def format_size_ratio(result: FamilyResult, name: str) -> str:
    float_bytes = result.files["float"].size_bytes
    if name == "float":
        return format_size(float_bytes)
    return f"{result.files[name].size_bytes / float_bytes:.2f}"


def format_speedup(result: FamilyResult, name: str) -> str:
    float_ms = result.files["float"].latency_ms
    if name == "float":
        return format_milliseconds(float_ms)
    return f"{float_ms / result.files[name].latency_ms:.2f}x"


def render_results(results: dict[str, FamilyResult], quantizer_names: list[str]) -> str:
    """Return one table for each metric. `results` has a result for each family name."""
    tables = (
        ("Test accuracy, and its change in points", format_accuracy, ["float", *quantizer_names]),
        ("Predictions equal to float's", format_agreement, quantizer_names),
        ("Size, and its fraction", format_size_ratio, ["float", *quantizer_names]),
        ("Latency, and the speedup", format_speedup, ["float", *quantizer_names, "pruned"]),
    )
    blocks = []
    for title, format_cell, names in tables:
        rows = []
        for family_name, result in results.items():
            cells = [format_cell(result, name) if name in result.files else "fails" for name in names]
            rows.append([family_name, *cells])
        blocks += [title, render_table(["Family", *names], rows)]
    return "\n\n".join(blocks)


def benchmark_dataset(
    dataset_directory: Path,
    family_names: list[str],
    work_directory: Path,
    prepare_only: bool,
    use_peers: bool,
) -> dict[str, FamilyResult]:
    """Return the result of each family, or none if `prepare_only`."""
    dataset = open_dataset(DataSpec(path=str(dataset_directory)), IMAGE_SIZE)
    results = {}
    for family_name in family_names:
        family = FAMILIES[family_name]
        directory = work_directory / family_name
        files = build_plantcompress_models(dataset, family_name, directory)
        if use_peers:
            files |= build_peer_models(dataset, family, directory)
        if prepare_only:
            continue
        result = evaluate_models(files, dataset, family)
        (directory / "row.json").write_text(json.dumps(asdict(result)))
        results[family_name] = result
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path, help="Dataset directories.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for the model files.")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--prepare", action="store_true", help="Build the files without evaluating them.")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="Omit the other quantizers.")
    args = parser.parse_args()
    configure_logging()
    configure_allocator()

    for dataset_directory in args.data:
        # The peers log to stdout, which is reserved for the tables.
        with suppress_library_output(), redirect_stdout(sys.stderr):
            results = benchmark_dataset(
                dataset_directory=dataset_directory.absolute(),
                family_names=args.families,
                work_directory=args.work.absolute() / dataset_directory.name,
                prepare_only=args.prepare,
                use_peers=args.peers,
            )
        tables = render_results(results, list_quantizer_names(args.peers))
        print(f"{dataset_directory.name}\n\n{tables}\n", flush=True)


if __name__ == "__main__":
    main()
