"""Measure the generated C code of full-int8 models: firmware cost, and agreement with `model.onnx`.

    python benchmarks/firmware.py tests/models/plantvillage-tiny.onnx --images data/plantvillage/test

Flash, RAM and instructions come from Arm GCC and QEMU's Cortex-M4, and repeat exactly. Agreement is computed
on all images with the host build, and on an evenly spaced sample in the emulator. `--images` has one
directory for each class.
"""

import argparse
import ctypes
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from plantcompress.evaluation.firmware import run_firmware
from plantcompress.export.c.footprint import compute_footprint
from plantcompress.export.c.session import CSession, load_library
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import ImageArray, decode_image, find_images, resize_image
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession

CAMERA_WIDTH = 320
CAMERA_HEIGHT = 240
# The value of this constant in model.h.
MODEL_RGB565_BIG_ENDIAN = 2
EMULATED_IMAGE_COUNT = 100


def convert_to_rgb565(frame: ImageArray) -> NDArray[np.uint8]:
    """Truncate `frame` (height, width, 3) to big-endian RGB565 of shape (height, width, 2)."""
    red, green, blue = np.moveaxis(frame.astype(np.uint16), -1, 0)
    pixels = (red >> 3 << 11) | (green >> 2 << 5) | (blue >> 3)
    return np.asarray(pixels.astype(">u2")[..., None].view(np.uint8))


def print_firmware_cost(graph: Int8Graph) -> None:
    image = np.zeros((1, graph.image.height, graph.image.width, 3), np.uint8)
    camera_frame = np.zeros((1, CAMERA_HEIGHT, CAMERA_WIDTH, 2), np.uint8)
    runs = {
        "DSP": run_firmware(graph, image),
        "portable": run_firmware(graph, image, extra_flags=["-DMODEL_PORTABLE"]),
        "DSP, 320x240 RGB565": run_firmware(graph, camera_frame, "MODEL_RGB565_BIG_ENDIAN"),
    }
    computed = compute_footprint(graph)
    print(f"  computed: flash {computed.flash_bytes:,}, RAM {computed.ram_bytes:,}")
    for name, run in runs.items():
        flash_bytes = run.footprint.flash_bytes
        ram_bytes = run.footprint.ram_bytes
        print(f"  {name}: flash {flash_bytes:,}, RAM {ram_bytes:,}, instructions {run.instruction_count:,}")


def print_agreement(model: onnx.ModelProto, image_directory: Path) -> None:
    graph = parse_int8_graph(model)
    library = load_library(graph)
    if library is None:
        raise SystemExit("This benchmark needs a C compiler.")
    onnx_session = OnnxRuntimeSession(model.SerializeToString())
    c_session = CSession(model)
    paths = list(find_images(image_directory))
    sample_step = max(1, len(paths) // EMULATED_IMAGE_COUNT)
    predictions: dict[str, list[int]] = {"model.onnx": [], "C": [], "C, 320x240 RGB565": []}
    sampled_images = []
    for index, path in enumerate(paths):
        decoded_image = decode_image(path, CAMERA_WIDTH)
        images = resize_image(decoded_image, c_session.image_size)[None]
        frame = convert_to_rgb565(np.asarray(decoded_image.resize((CAMERA_WIDTH, CAMERA_HEIGHT))))
        predictions["model.onnx"].append(int(onnx_session.compute_logits(images).argmax()))
        predictions["C"].append(int(c_session.compute_logits(images).argmax()))
        predictions["C, 320x240 RGB565"].append(classify_camera_frame(library, frame))
        if index % sample_step == 0:
            sampled_images.append(images[0])

    labels = np.array([c_session.classes.index(Path(path).parent.name) for path in paths])
    for name, predicted in predictions.items():
        equal_count = np.equal(predicted, predictions["model.onnx"]).sum()
        accuracy = np.mean(predicted == labels)
        print(f"  {name}: accuracy {accuracy:.2%}, {equal_count:,} of {len(paths):,} equal to model.onnx")
    sample = np.stack(sampled_images)
    errors = np.abs(run_firmware(graph, sample).records["logits"] - c_session.compute_logits(sample))
    print(f"  emulated against host, {len(sample)} images: largest logit difference {errors.max():.1g}")


def classify_camera_frame(library: ctypes.CDLL, frame: NDArray[np.uint8]) -> int:
    height, width, _ = frame.shape
    return int(library.model_classify_frame(frame.tobytes(), width, height, MODEL_RGB565_BIG_ENDIAN, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--images", type=Path)
    arguments = parser.parse_args()
    for path in arguments.models:
        print(path)
        model = onnx.load(find_model_file(path))
        print_firmware_cost(parse_int8_graph(model))
        if arguments.images:
            print_agreement(model, arguments.images)


if __name__ == "__main__":
    main()
