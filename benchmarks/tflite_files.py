"""Measure the .tflite files of full-int8 models: size, arena, writing time and agreement with `model.onnx`.

    python benchmarks/tflite_files.py tests/models/plantvillage-tiny.onnx --images data/plantvillage/test

LiteRT classifies all images, and tflite-micro an evenly spaced sample, in an arena of the computed size.
`--images` has one directory for each class.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro import runtime as tflite_micro

from plantcompress.evaluation.backends.base import create_backend
from plantcompress.export.tflite.profile import profile_tflite
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import ImageArray, find_images, read_image
from plantcompress.inference.litert_session import LiteRTSession
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.targets import TARGETS, TFLITE_FILE_NAME

MICRO_IMAGE_COUNT = 100


def classify_in_tflite_micro(content: bytes, images: ImageArray) -> list[int]:
    interpreter = tflite_micro.Interpreter.from_bytes(content, arena_size=profile_tflite(content).arena_bytes)
    predicted = []
    for image in images:
        interpreter.set_input((image[None] ^ 128).view(np.int8), 0)
        interpreter.invoke()
        predicted.append(int(interpreter.get_output(0).argmax()))
    return predicted


def print_measurements(onnx_file: Path, image_directory: Path) -> None:
    onnx_content = onnx_file.read_bytes()
    onnx_session = OnnxRuntimeSession(onnx_content)
    paths = list(find_images(image_directory))
    images = np.stack([read_image(path, onnx_session.image_size) for path in paths])
    labels = np.array([onnx_session.classes.index(Path(path).parent.name) for path in paths])
    expected = np.array([onnx_session.compute_logits(image[None]).argmax() for image in images])
    print(f"{onnx_file}: {len(onnx_content):,} bytes, accuracy {np.mean(expected == labels):.2%}")

    for target_name in ("litert", "mediapipe"):
        start_seconds = time.process_time()
        content = create_backend(TARGETS[target_name]).render_files(onnx_content)[TFLITE_FILE_NAME]
        write_seconds = time.process_time() - start_seconds
        print(f"  {target_name}: {len(content):,} bytes, written in {write_seconds:.3f} CPU seconds")
        if target_name == "mediapipe":
            continue
        predicted = LiteRTSession(content).compute_logits(images).argmax(axis=1)
        print(
            f"    accuracy {np.mean(predicted == labels):.2%}, agreement {np.mean(predicted == expected):.2%}"
        )
        sample = slice(None, None, max(1, len(images) // MICRO_IMAGE_COUNT))
        is_equal = np.equal(classify_in_tflite_micro(content, images[sample]), expected[sample])
        arena_bytes = profile_tflite(content).arena_bytes
        print(f"    tflite-micro, arena {arena_bytes:,}: {is_equal.sum()} of {len(is_equal)} answers equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    arguments = parser.parse_args()
    for model in arguments.models:
        print_measurements(find_model_file(model), arguments.images)


if __name__ == "__main__":
    main()
