"""Hub downloads and their errors, against a mock hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

from plantcompress.errors import InputError, WeightsDownloadError
from plantcompress.models import hub
from plantcompress.models.builder import create_model

COMMIT = "a" * 40
REPOSITORY = "owner/model"
FILENAME = "model.safetensors"


class MockHubHandler(BaseHTTPRequestHandler):
    """Answers with each of `server.failures`, a status and headers, and then with `server.content`."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        failures = self.server.failures[self.command]
        status, headers = failures.pop(0) if failures else (200, {})
        self.body = self.server.content if status == 200 else b""
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "ETag": '"etag"', **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.paths = []
        server.failures = {"HEAD": [], "GET": []}
        server.content = b"weights"
        server.delays = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub.time, "sleep", server.delays.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "error_code", "expected_fix"),
    [
        (401, "GatedRepo", "hf auth login"),
        (404, "RepoNotFound", "`arch`"),
        (404, "RevisionNotFound", "revision"),
        (404, "EntryNotFound", "`arch`"),
        (403, "", "403"),
    ],
)
def test_permanent_error_names_the_repository_file_and_fix_without_a_retry(
    server, status, error_code, expected_fix
):
    server.failures["HEAD"] = 9 * [(status, {"X-Error-Code": error_code})]
    with pytest.raises(WeightsDownloadError) as raised:
        hub.download_hub_file(REPOSITORY, [FILENAME])
    assert all(text in str(raised.value) for text in (REPOSITORY, FILENAME, expected_fix))
    assert server.delays == []


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_rate_limit_retries_are_logged_and_ignore_retry_after(server, method, monkeypatch):
    warnings = []
    monkeypatch.setattr(hub, "log_warning", warnings.append)
    server.failures[method] = 99 * [(429, {"Retry-After": "200"})]
    with pytest.raises(WeightsDownloadError, match="429"):
        hub.download_hub_file(REPOSITORY, [FILENAME])
    assert server.delays == [1, 3, 9]
    assert len(warnings) == 3


def test_download_recovers_from_a_server_error_and_is_then_cached(server):
    server.failures["HEAD"] = [(503, {})]
    file = hub.download_hub_file(REPOSITORY, [FILENAME])
    assert (file.source, file.path.read_bytes(), server.delays) == (f"{REPOSITORY}@{COMMIT}", b"weights", [1])
    server.paths.clear()
    assert hub.download_hub_file(REPOSITORY, [FILENAME]) == file
    assert server.paths == []


def test_pinned_revision_is_requested_unless_another_is_given(server):
    repository, revision = next(iter(hub.PINNED_REVISIONS.items()))
    hub.download_hub_file(repository, [FILENAME])
    hub.download_hub_file(f"{repository}@v2", [FILENAME])
    assert {path.split("/")[-2] for path in server.paths} == {revision, "v2"}


def test_timm_weights_load_from_the_recorded_commit(server):
    published_network = timm.create_model("test_resnet")
    server.content = safetensors.torch.save(published_network.state_dict())
    model = create_model("test_resnet", ["a", "b"], 32, pretrained=True)
    assert torch.equal(model.network.conv1[0].weight, published_network.conv1[0].weight)
    assert model.metadata.hub_revision == f"timm/test_resnet.r160_in1k@{COMMIT}"


def test_construction_error_is_not_reported_as_a_download_error(server):
    with pytest.raises(InputError) as raised:
        create_model("test_resnet", ["a", "b"], 32, pretrained=True)  # The file is not in safetensors format.
    assert not isinstance(raised.value, WeightsDownloadError)
