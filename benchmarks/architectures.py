"""Train, prune, quantize and reopen one member of each timm and torchvision family, at a tiny size.

    python benchmarks/architectures.py --results results.json [--retry] [ARCH...]

The weights are random and the images synthetic: this tests that the stages work, not their accuracy. Results
are kept in the file, so an interrupted run resumes. `--retry` repeats the architectures that failed.
"""

import argparse
import json
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stage_configs import resolve_stage_config

from plantcompress.console import suppress_library_output
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.synthetic import write_synthetic_dataset
from plantcompress.errors import get_first_line
from plantcompress.models.model import Model, count_parameters
from plantcompress.models.registry import get_architecture
from plantcompress.models.serialization import load_model, save_model
from plantcompress.pruning.verification import UnprunableModelError
from plantcompress.recipe.config import PruneConfig, QuantizeConfig, TrainConfig
from plantcompress.recipe.schema import DataSpec
from plantcompress.stages.context import StageContext
from plantcompress.stages.prune import run_prune_stage
from plantcompress.stages.quantize import run_quantize_stage
from plantcompress.stages.train import run_train_stage

# A small member of each family, and a small input size in pixels that it accepts.
IMAGE_SIZES = {
    "test_resnet": 32,
    "test_efficientnet": 32,
    "test_vit": 32,
    "test_convnext": 32,
    "test_byobnet": 32,
    "test_nfnet": 32,
    "test_mambaout": 32,
    "test_coatnet": 64,
    "test_vit_relpos": 32,
    "torchvision:squeezenet1_1": 32,
    "torchvision:shufflenet_v2_x0_5": 32,
    "torchvision:googlenet": 32,
    "torchvision:mnasnet0_5": 32,
    "torchvision:mobilenet_v2": 32,
    "torchvision:alexnet": 64,
    "lcnet_035": 32,
    "regnetx_002": 32,
    "ese_vovnet19b_slim": 32,
    "dla46_c": 32,
    "cs3darknet_s": 32,
    "selecsls42": 32,
    "fasternet_t0": 32,
    "starnet_s050": 32,
    "hgnetv2_b0": 32,
    "skresnet18": 32,
    "resnest14d": 32,
    "resnetv2_18": 32,
    "legacy_seresnet18": 32,
    "hardcorenas_a": 32,
    "poolformer_s12": 32,
    "inception_next_atto": 32,
    "edgenext_xx_small": 32,
    "pvt_v2_b0": 32,
    "pit_ti_distilled_224": 32,
    "mixer_s32_224": 64,
    "convmixer_1024_20_ks9_p14": 28,
    "efficientvit_b0": 32,
    "mobilevit_xxs": 64,
    "levit_128s": 64,
    "ghostnet_050": 32,
}
IMAGES_PER_CLASS = 3
PRUNE_RATIO = 0.5


@dataclass
class ArchitectureResult:
    """What one architecture did. `error` names the step that failed and its cause."""

    kept_fraction: float | None = None
    """The fraction of the parameters that pruning kept; None if pruning was refused."""
    method: str | None = None
    int8_bytes: int | None = None
    refusal: str | None = None
    error: str | None = None
    cpu_seconds: float = 0


def create_dataset(directory: Path, image_size: int) -> Dataset:
    """Return a synthetic dataset with one image per class in each split, written to `directory`."""
    write_synthetic_dataset(directory, images_per_class=IMAGES_PER_CLASS)
    return open_dataset(DataSpec(path=str(directory)), image_size)


def run_architecture(arch: str, image_size: int, dataset: Dataset, directory: Path) -> ArchitectureResult:
    """Run the stages on `arch`, reopening each stage's model. `directory` is empty and holds their files."""
    result = ArchitectureResult()
    train_count = len(dataset.split_indices["train"])
    train_values = {
        "arch": arch,
        "pretrained": False,
        "image_size": image_size,
        "optimizer": "sgd",
        "lr": 1e-4,
    }
    train_stage = {"train": train_values | {"epochs": 1}}
    context = StageContext(name=arch, dataset=dataset, checkpoint_directory=directory)
    torch.manual_seed(0)
    train_config = resolve_stage_config([train_stage], TrainConfig, train_count)
    model = reopen_model(run_train_stage(train_config, context).model, directory)

    prune_stage = {"prune": {"ratio": PRUNE_RATIO, "epochs": 0}}
    prune_config = resolve_stage_config([train_stage, prune_stage], PruneConfig, train_count)
    try:
        pruned_model = run_prune_stage(prune_config, replace(context, parent=model)).model
    except UnprunableModelError as error:
        result.refusal = str(error)
    else:
        result.kept_fraction = count_parameters(pruned_model) / count_parameters(model)
        model = reopen_model(pruned_model, directory)

    quantize_stage: dict[str, Any] = {"quantize": {"max_drop": 1}}
    quantize_config = resolve_stage_config([train_stage, quantize_stage], QuantizeConfig, train_count)
    val_correct = np.zeros(len(dataset.split_indices["val"]), bool)
    output = run_quantize_stage(
        quantize_config, replace(context, parent=model, parent_val_correct=val_correct)
    )
    if output.exported is None or output.record.quantization is None:
        raise AssertionError("The quantize stage returned no file or no summary.")
    reopen_model(output.model, directory)
    result.method = output.record.quantization.method
    result.int8_bytes = len(output.exported.content)
    return result


@torch.no_grad()
def reopen_model(model: Model, directory: Path) -> Model:
    """Save and load `model`, and raise `AssertionError` unless its logits are finite and unchanged."""
    save_model(model, directory)
    reopened_model = load_model(directory)
    inputs = torch.randn(model.create_example_input().shape)
    torch.testing.assert_close(
        reopened_model.network(inputs), model.network.eval()(inputs), rtol=1e-3, atol=1e-3
    )
    return reopened_model


def format_table(results: dict[str, Any]) -> str:
    """Return the Markdown table of `docs/models.md`."""
    lines = ["| Family | Tested `arch` | Pixels | Parameters kept | Quantization |", "|---|---|--:|--:|---|"]
    for arch in sorted(results, key=lambda arch: get_architecture(arch).family):
        result = ArchitectureResult(**results[arch])
        kept = "refused" if result.kept_fraction is None else f"{result.kept_fraction:.0%}"
        outcome = f"| {result.error}" if result.error else f"{kept} | `{result.method}`"
        lines.append(f"| {get_architecture(arch).family} | `{arch}` | {IMAGE_SIZES[arch]} | {outcome} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", nargs="*", choices=IMAGE_SIZES, metavar="ARCH")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--retry", action="store_true")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}

    with tempfile.TemporaryDirectory() as data_directory, suppress_library_output():
        dataset = create_dataset(Path(data_directory) / "leaves", max(IMAGE_SIZES.values()))
        for arch in arguments.archs or IMAGE_SIZES:
            if not arguments.archs and arch in results and not (arguments.retry and results[arch]["error"]):
                continue
            start_time = time.process_time()
            try:
                with tempfile.TemporaryDirectory() as directory:
                    result = run_architecture(arch, IMAGE_SIZES[arch], dataset, Path(directory))
            except Exception as error:  # One architecture's failure is a result, not the end of the run.
                traceback.print_exc()
                result = ArchitectureResult(error=f"{type(error).__name__}: {get_first_line(error)}")
            result.cpu_seconds = round(time.process_time() - start_time, 1)
            results[arch] = asdict(result)
            arguments.results.write_text(json.dumps(results, indent=1))
            print(arch, result, flush=True)
    print(format_table(results))


if __name__ == "__main__":
    main()
