"""Resolve the recipe key `device` for the cache key of a model, without importing torch on a cached run."""

import os
import platform
import shutil
import sys
from pathlib import Path

from plantcompress.cache import compute_digest, get_or_compute_text, hash_source_code

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# NVIDIA, AMD, and any GPU under WSL.
DEVICE_FILE_PATTERNS = ("nvidia[0-9]*", "kfd", "dxg")


def resolve_device_type(device: str) -> str:
    """Return "cpu", "cuda" or "mps" for a value of `device`, such as "auto" or "cuda:1"."""
    if device != "auto":
        return device.partition(":")[0]
    cache_key = compute_digest(_describe_accelerators(), hash_source_code(("training.device",), ("torch",)))
    cached_device_type = get_or_compute_text("device", cache_key, _query_device_type)
    return _query_device_type() if "torch" in sys.modules else cached_device_type


def _query_device_type() -> str:
    from plantcompress.training.device import create_device_context

    return create_device_context("auto", precision="float32").device.type


def _describe_accelerators() -> list[object]:
    """Return values that change when a GPU or its driver is installed, updated, hidden or removed."""
    device_files = sorted(file for pattern in DEVICE_FILE_PATTERNS for file in Path("/dev").glob(pattern))
    driver_tool = shutil.which("nvidia-smi")
    driver_modified_ns = Path(driver_tool).stat().st_mtime_ns if driver_tool else None
    # Machines that share a cache may have different GPUs. Without one, a new container needs no new query.
    host_name = platform.node() if device_files or driver_tool else None
    visibility = [os.environ.get(name) for name in VISIBILITY_VARIABLES]
    return [platform.system(), platform.machine(), host_name, device_files, driver_modified_ns, visibility]
