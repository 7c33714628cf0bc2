"""The models that `reports/README.md` lists export as they are committed."""

import re
import shutil

import pytest
from helpers import REPOSITORY_ROOT

REPORTS_DIRECTORY = REPOSITORY_ROOT / "reports"
INDEX_TEXT = (REPORTS_DIRECTORY / "README.md").read_text("utf-8")
# Captures the run and the model of each row whose file is under 2 MB.
SMALL_MODEL_PATTERN = re.compile(r"^\| \[([\w-]+)\].*?`(\S+)` \| \S+ \| (?:\S+ KB|1\.\d+ MB)", re.MULTILINE)
FULL_INT8_MODELS = [("plantvillage", "small"), ("plantvillage", "tiny"), ("deepweeds", "best")]
CASES = [
    *((*model, "openvino") for model in SMALL_MODEL_PATTERN.findall(INDEX_TEXT)),
    *((*model, to) for model in FULL_INT8_MODELS for to in ("litert", "mediapipe", "c")),
]


@pytest.mark.parametrize(("run_name", "model_name", "to"), CASES)
def test_listed_model_exports_from_its_onnx_file_alone(run_cli, tmp_path, run_name, model_name, to):
    onnx_file = shutil.copy(REPORTS_DIRECTORY / run_name / "models" / model_name / "model.onnx", tmp_path)
    result = run_cli("export", onnx_file, "--to", to, "--out", tmp_path / "exported", "--json")
    assert result.exit_code == 0, result
    assert result.parse_json()["size_bytes"] > 0
