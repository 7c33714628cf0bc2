"""The code examples in docs/deploy.md, run unmodified on an exported model."""

import http.server
import re
import shutil
import subprocess
import sys
import threading
from functools import partial

from helpers import REPOSITORY_ROOT, open_browser_page
from PIL import Image

import plantcompress
from plantcompress.images import read_image
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession


def read_code_example(language):
    """Return the first code block in `language` from docs/deploy.md."""
    page = (REPOSITORY_ROOT / "docs/deploy.md").read_text("utf-8")
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


def find_example_images(model_directory, dataset_directory, tmp_path):
    """Return, by expected output, a flat color and each class's image that is farthest from `unsure`."""
    session = OnnxRuntimeSession(model_directory)

    def compute_margin(prediction):
        image = read_image(prediction.path, session.image_size)
        return prediction.confidence - session.compute_outputs(image[None]).outlier_scores[0]

    predictions = sorted(plantcompress.predict(model_directory, dataset_directory), key=compute_margin)
    image_paths = {prediction.label: prediction.path for prediction in predictions if not prediction.unsure}
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    return {"unsure": tmp_path / "red.png", **image_paths}


def test_python_example_prints_the_label_and_confidence_or_unsure(run_directory, dataset_directory, tmp_path):
    model_directory = run_directory / "models/int8"
    image_paths = find_example_images(model_directory, dataset_directory, tmp_path)
    _, image_path = image_paths.popitem()
    (expected,) = plantcompress.predict(model_directory, image_path)
    command = [sys.executable, "-c", read_code_example("python"), model_directory / "model.onnx"]
    output = subprocess.check_output([*command, image_path], text=True)
    assert output.strip() == f"{expected.label} {expected.confidence:.0%}"
    assert subprocess.check_output([*command, image_paths["unsure"]], text=True).strip() == "unsure"


def test_browser_example_displays_the_predicted_label(run_directory, dataset_directory, tmp_path):
    site_directory = shutil.copytree(run_directory / "models/int8", tmp_path / "site")
    (site_directory / "index.html").write_text(read_code_example("html"), "utf-8")
    # `make test` installs these packages.
    (site_directory / "node_modules").symlink_to(REPOSITORY_ROOT / "tests/web/node_modules")
    image_paths = find_example_images(site_directory, dataset_directory, tmp_path)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=site_directory)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, open_browser_page() as page:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        page.wait_for_selector("input:enabled")
        for expected_label, image_path in image_paths.items():
            page.set_input_files("input", image_path)
            page.wait_for_function(
                "label => document.querySelector('output').textContent.startsWith(label)", arg=expected_label
            )
            assert re.sub(r" \d+%$", "", page.inner_text("output")) == expected_label
        server.shutdown()
