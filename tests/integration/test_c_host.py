"""The generated C code, built for this machine."""

import ctypes
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from int8_networks import TINY_MODEL_FILE, NetworkBuilder, create_random_images, create_random_model
from PIL import Image

from plantcompress.export.c.session import CSession
from plantcompress.export.c.simulation import Simulation
from plantcompress.export.c.toolchain import find_host_compiler, run_tool, write_sources
from plantcompress.export.c.writer import C_FILE_NAMES, is_generated_c_file, render_c_files
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.images import resize_image
from plantcompress.inference.session import compute_unsure_mask, softmax

COMPILER = find_host_compiler() or []
DRIVER_FILE = Path(__file__).with_name("c_driver.c")
STRICT_FLAGS = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Wdouble-promotion", "-Werror")
SANITIZER_FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
RGB888, RGB565_LITTLE_ENDIAN, RGB565_BIG_ENDIAN = range(3)
SMALL_IMAGE_SIZE = 16
SPECIAL_CLASS_NAMES = ['a "b" \\', "*/ x /* //", "??/ %s {{ 1 }}", "line\nbreak\x017", "葉 é", ""]

pytestmark = pytest.mark.skipif(not COMPILER, reason="needs a C compiler")


def build_driver(model: onnx.ModelProto, directory: Path):
    """Build c_driver.c with sanitizers. Return a function from frames and their format to its records."""
    write_sources(render_c_files(parse_int8_graph(model)), directory)
    run_tool([*COMPILER, *STRICT_FLAGS, *SANITIZER_FLAGS, "-I.", str(DRIVER_FILE), "-o", "driver"], directory)
    graph = parse_int8_graph(model)
    class_shape = graph.head.bias.shape
    record_type = [
        ("image", np.uint8, (graph.image.height, graph.image.width, 3)),
        ("logits", np.float32, class_shape),
        ("probabilities", np.float32, class_shape),
        ("outlier_score", np.float32),
        ("unsure", np.int32),
    ]

    def run_driver(frames: np.ndarray, pixel_format: int = RGB888) -> np.ndarray:
        _, height, width = frames.shape[:3]
        command = [directory / "driver", str(width), str(height), str(pixel_format)]
        # The leak detector needs ptrace, which containers can forbid, and the code has no heap.
        environment = {"ASAN_OPTIONS": "detect_leaks=0"}
        output = subprocess.check_output(command, input=frames.tobytes(), env=environment)
        return np.frombuffer(output, record_type)

    return run_driver


def create_small_model(classes: list[str]) -> onnx.ModelProto:
    builder = NetworkBuilder(seed=0, image_size=SMALL_IMAGE_SIZE)
    builder.add_convolution(6)
    return builder.build_model(classes)


@pytest.fixture(scope="module")
def run_small_driver(tmp_path_factory):
    return build_driver(create_small_model(["a", "b"]), tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("seed", range(12))
def test_random_network_is_free_of_undefined_behavior_and_matches_the_simulation(seed, tmp_path):
    model = create_random_model(seed)
    graph = parse_int8_graph(model)
    images = create_random_images(graph.image.width)

    records = build_driver(model, tmp_path)(images)

    expected = Simulation(graph).compute_outputs(images)
    probabilities = softmax(expected.logits)
    np.testing.assert_allclose(records["logits"], expected.logits, atol=1e-5)
    np.testing.assert_allclose(records["probabilities"], probabilities, atol=1e-5)
    np.testing.assert_allclose(records["outlier_score"], expected.outlier_scores, atol=1e-5)
    expected_unsure = compute_unsure_mask(
        probabilities.max(axis=1), expected.outlier_scores, unsure_below=0.5
    )
    np.testing.assert_array_equal(records["unsure"], expected_unsure)


@pytest.mark.parametrize(
    ("width", "height"),
    [(16, 16), (17, 16), (16, 17), (32, 48), (53, 41), (640, 480), (8192, 16), (16, 8192)],
)
def test_frames_are_resized_like_the_training_images(run_small_driver, width, height):
    frames = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    frames[1, : height // 2, : width // 2] = 255

    images = run_small_driver(frames)["image"]

    expected_images = [resize_image(Image.fromarray(frame), SMALL_IMAGE_SIZE) for frame in frames]
    assert np.abs(images.astype(int) - expected_images).max() <= 1


@pytest.mark.parametrize(
    ("pixel_format", "dtype"), [(RGB565_LITTLE_ENDIAN, "<u2"), (RGB565_BIG_ENDIAN, ">u2")]
)
@pytest.mark.parametrize("frame_size", [16, 37])
def test_rgb565_components_span_the_whole_range(run_small_driver, pixel_format, dtype, frame_size):
    pixels = np.random.default_rng(0).integers(0, 2**16, (1, frame_size, frame_size))
    red, green, blue = pixels >> 11, pixels >> 5 & 63, pixels & 31
    rgb = np.stack([red << 3 | red >> 2, green << 2 | green >> 4, blue << 3 | blue >> 2], axis=-1)

    records = run_small_driver(pixels.astype(dtype), pixel_format)

    np.testing.assert_array_equal(records["image"], run_small_driver(rgb.astype(np.uint8))["image"])


def test_library_builds_alone_and_keeps_class_names_as_text(tmp_path):
    model = create_small_model(SPECIAL_CLASS_NAMES)
    write_sources(render_c_files(parse_int8_graph(model)), tmp_path)
    run_tool([*COMPILER, *STRICT_FLAGS, "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so"], tmp_path)
    library = ctypes.CDLL(str(tmp_path / "model.so"))
    library.model_get_class_name.restype = ctypes.c_char_p
    images = create_random_images(SMALL_IMAGE_SIZE, count=1)
    probabilities = (ctypes.c_float * len(SPECIAL_CLASS_NAMES))()

    class_index = library.model_classify(images.tobytes(), probabilities)

    expected = softmax(Simulation(parse_int8_graph(model)).compute_outputs(images).logits[0])
    np.testing.assert_allclose(list(probabilities), expected, atol=1e-5)
    assert class_index == expected.argmax() == library.model_classify(images.tobytes(), None)
    names = [library.model_get_class_name(index).decode() for index in range(len(SPECIAL_CLASS_NAMES))]
    assert names == SPECIAL_CLASS_NAMES
    assert all(is_generated_c_file(tmp_path / name) for name in C_FILE_NAMES)
    assert not is_generated_c_file(DRIVER_FILE)


def test_example_classifies_a_ppm_file_and_its_self_test_detects_changed_weights(tmp_path):
    model = onnx.load(TINY_MODEL_FILE)
    sources = render_c_files(parse_int8_graph(model))
    build_example = partial(
        run_tool, [*COMPILER, *STRICT_FLAGS, "example.c", "model.c", "-o", "example"], tmp_path
    )
    image = create_random_images(128, count=1)
    Image.fromarray(image[0]).save(tmp_path / "leaf.ppm")
    write_sources(sources, tmp_path)
    build_example()

    class_name = run_tool([str(tmp_path / "example"), "leaf.ppm"], tmp_path).split("\t")[0]

    graph = parse_int8_graph(model)
    class_index = Simulation(graph).compute_outputs(image).logits.argmax()
    assert class_name == json.loads(graph.metadata["classes"])[class_index]
    for array_name in ("weights_2", "head_weights"):
        changed_source = re.sub(rf"({array_name}\[\].*\n).*\n", r"\g<1>" + "127, " * 16, sources["model.c"])
        write_sources({"model.c": changed_source}, tmp_path)
        build_example()
        assert subprocess.run([tmp_path / "example"], capture_output=True).returncode == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_session_gives_the_same_outputs_without_a_working_compiler(compiler, monkeypatch):
    model = create_random_model(0)
    compiled_session = CSession(model)
    monkeypatch.setenv("CC", compiler)
    simulated_session = CSession(model)
    images = create_random_images(compiled_session.image_size, count=20)

    with ThreadPoolExecutor(4) as executor:
        compiled_outputs = list(executor.map(compiled_session.compute_outputs, [images] * 4))

    assert compiled_session.runtime != simulated_session.runtime
    expected = simulated_session.compute_outputs(images)
    for outputs in compiled_outputs:
        np.testing.assert_allclose(outputs.logits, expected.logits, atol=1e-5)
        np.testing.assert_allclose(outputs.outlier_scores, expected.outlier_scores, atol=1e-5)
