"""Download files from the Hugging Face Hub at a fixed commit, with bounded retries and specific errors."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from plantcompress.console import log_status, log_warning
from plantcompress.errors import WeightsDownloadError, get_first_line

# Any other repository stays at the commit that is first downloaded to the machine's hub cache.
PINNED_REVISIONS = {
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "timm/vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
RETRY_DELAYS_SECONDS = (1, 3, 9)
OFFLINE_FIX = "To use a copy that you downloaded, set `weights`."


@dataclass(frozen=True)
class HubFile:
    """A downloaded file, and the commit of `repository` that it belongs to."""

    repository: str
    commit: str
    path: Path

    @property
    def source(self) -> str:
        """`REPOSITORY@COMMIT`."""
        return f"{self.repository}@{self.commit}"


class MissingHubFileError(WeightsDownloadError):
    """The repository has none of the requested files."""


class _RetryableStatusError(Exception):
    """A response of status 429 or 5xx."""


def download_hub_file(source: str, filenames: Sequence[str]) -> HubFile:
    """Return the first of `filenames` that the repository has. A cached file needs no request.

    `source` is `REPOSITORY` or `REPOSITORY@REVISION`.
    """
    repository, _, revision = source.partition("@")
    revision = revision or PINNED_REVISIONS.get(repository, "main")
    for filename in filenames:
        path = _get_or_download_file(repository, filename, revision)
        if path is not None:
            # The hub cache stores a file as snapshots/COMMIT/FILENAME.
            return HubFile(repository, commit=path.parents[filename.count("/")].name, path=path)
    raise MissingHubFileError(
        f"The hub repository {repository} has no {' or '.join(filenames)} at revision {revision}. "
        f"Check `arch`. {OFFLINE_FIX}"
    )


def _get_or_download_file(repository: str, filename: str, revision: str) -> Path | None:
    """Return the cached path of the file, or None if the repository has no such file."""
    delays = list(RETRY_DELAYS_SECONDS)
    while True:
        try:
            cached_path = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
            if cached_path is not None:
                # A value that is not a path marks a file that is known to be absent.
                return Path(cached_path) if isinstance(cached_path, str) else None
            return _download_file(repository, filename, revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except (_RetryableStatusError, httpx2.HTTPError, OSError, ValueError) as error:
            cause, fix = _explain_error(error, repository, revision)
            message = f"Cannot download {filename} from the hub repository {repository}: {cause}."
            if not delays or not isinstance(error, _RetryableStatusError | httpx2.TransportError):
                raise WeightsDownloadError(f"{message} {fix} {OFFLINE_FIX}") from None
            log_warning(f"{message} Retrying in {delays[0]} s; retries left: {len(delays)}.")
            time.sleep(delays.pop(0))


def _download_file(repository: str, filename: str, revision: str) -> Path:
    with _raise_on_retryable_status():
        # `hf_hub_download` retries a failed metadata request silently, and then discards its cause.
        url = huggingface_hub.hf_hub_url(repository, filename, revision=revision)
        timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        with suppress(hub_errors.RemoteEntryNotFoundError):  # The download caches the file's absence.
            metadata = huggingface_hub.get_hf_file_metadata(url, timeout=timeout)
            log_status(f"Downloading {filename} ({(metadata.size or 0) / 1e6:.1f} MB) from {repository}...")
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


@contextmanager
def _raise_on_retryable_status() -> Iterator[None]:
    """Raise `_RetryableStatusError` before huggingface_hub can sleep for a server's `Retry-After`."""

    def check_status(response: httpx2.Response) -> None:
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS or response.is_server_error:
            raise _RetryableStatusError(f"HTTP {response.status_code} {response.reason_phrase}")

    response_hooks = huggingface_hub.get_session().event_hooks["response"]
    response_hooks.append(check_status)
    try:
        yield
    finally:
        response_hooks.remove(check_status)


def _explain_error(error: Exception, repository: str, revision: str) -> tuple[str, str]:
    """Return the cause of a failed download, and a sentence with its fix."""
    login = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case hub_errors.GatedRepoError():
            return "it is gated", f"Request access at https://huggingface.co/{repository}, then {login}."
        case hub_errors.RepositoryNotFoundError():
            return "it does not exist, or is private", f"Check `arch`; for a private repository, {login}."
        case hub_errors.RevisionNotFoundError():
            return f"it has no revision {revision}", "Check `arch` and HF_ENDPOINT."
        case hub_errors.OfflineModeIsEnabled():
            return "it is not cached, and HF_HUB_OFFLINE is set", "Unset HF_HUB_OFFLINE."
        case hub_errors.HfHubHTTPError():
            status = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
            return status, f"Check HF_ENDPOINT and any proxy, and {login}."
        case _RetryableStatusError():
            return str(error), f"Try again later. For a higher rate limit, {login}."
        case httpx2.TransportError():
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            return cause, "Check the network, HF_ENDPOINT and HTTPS_PROXY."
        case _:
            return get_first_line(error).rstrip("."), "Check HF_ENDPOINT, and that HF_HOME is writable."
