"""Compare `predict` with a plain Pillow loop on large images, and a model's latency with DiseasedCNN-Lite's.

python benchmarks/predicting.py MODEL data/plantvillage/test --work DIR
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from inputs import CLI_COMMAND
from PIL import Image

from plantcompress.concurrency import map_in_threads
from plantcompress.evaluation.benchmark import benchmark_interleaved
from plantcompress.export.onnx_export import export_onnx
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import find_images
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.builder import create_reference_model

IMAGE_COUNT = 200
CAMERA_WIDTH = 4000
CAMERA_HEIGHT = 3000
LATENCY_ROUND_COUNT = 60
BASELINE_SCRIPT = """
import json, pathlib, sys, numpy, onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
image_size = session.get_inputs()[0].shape[1]

def predict_label(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    image = image.resize((image_size, image_size), Image.BILINEAR)
    logits = session.run(None, {"image": numpy.asarray(image)[None]})[0]
    return classes[logits.argmax()]

paths = sorted(pathlib.Path(sys.argv[2]).iterdir())
print(json.dumps([{"label": predict_label(path)} for path in paths]))
"""


def write_upscaled_images(source_directory: Path, output_directory: Path) -> None:
    """Upscale a sample of images to camera resolution.

    Sensor noise is added because it determines a camera's JPEG file size, and therefore the decoding time.
    """
    source_paths = np.random.default_rng(0).permutation(list(find_images(source_directory)))[:IMAGE_COUNT]
    noise = np.random.default_rng(0).integers(-5, 6, size=(CAMERA_HEIGHT, CAMERA_WIDTH, 1), dtype=np.int16)
    output_directory.mkdir(parents=True)

    def write_image(index: int) -> None:
        image = Image.open(source_paths[index]).convert("RGB")
        image = image.resize((CAMERA_WIDTH, CAMERA_HEIGHT), Image.Resampling.BICUBIC)
        pixels = (np.asarray(image) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(output_directory / f"{index:03}.jpg", quality=90)

    list(map_in_threads(write_image, range(IMAGE_COUNT)))


def run_prediction_command(command: list[str | Path]) -> tuple[list[str], float]:
    """Run `command`, which prints predictions as JSON. Return the labels and the elapsed seconds."""
    start_time = time.monotonic()
    predictions = json.loads(subprocess.check_output(command))
    labels = [prediction["label"] for prediction in predictions]
    return labels, time.monotonic() - start_time


def compare_prediction_time(model_file: Path, image_directory: Path) -> None:
    labels, seconds = run_prediction_command([*CLI_COMMAND, "predict", model_file, image_directory, "--json"])
    baseline_command: list[str | Path] = [sys.executable, "-c", BASELINE_SCRIPT, model_file, image_directory]
    baseline_labels, baseline_seconds = run_prediction_command(baseline_command)
    mean_megabytes = np.mean([file.stat().st_size for file in image_directory.iterdir()]) / 1e6
    agreement = np.equal(labels, baseline_labels).mean()
    print(
        f"{IMAGE_COUNT} images of {mean_megabytes:.1f} MB: "
        f"predict {seconds:.1f} s, Pillow loop {baseline_seconds:.1f} s"
    )
    print(f"Speedup {baseline_seconds / seconds:.1f}x; label agreement {agreement:.1%}")


def compare_latency(model_file: Path) -> None:
    reference_content = export_onnx(create_reference_model("diseasedcnn-lite")).SerializeToString()
    sessions = [OnnxRuntimeSession(model_file), OnnxRuntimeSession(reference_content)]
    timing, reference_timing = benchmark_interleaved(sessions, rounds=LATENCY_ROUND_COUNT)
    print(
        f"Latency {timing.latency_ms:.3f} ms; DiseasedCNN-Lite in float32 at 224 px "
        f"{reference_timing.latency_ms:.3f} ms; ratio {timing.latency_ms / reference_timing.latency_ms:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A model.onnx file or its directory.")
    parser.add_argument("photos", type=Path, help=f"Directory with at least {IMAGE_COUNT} images.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for the upscaled images.")
    args = parser.parse_args()

    model_file = find_model_file(args.model)
    image_directory = args.work / "large"
    if not image_directory.exists():
        write_upscaled_images(args.photos, image_directory)
    compare_prediction_time(model_file, image_directory)
    compare_latency(model_file)


if __name__ == "__main__":
    main()
