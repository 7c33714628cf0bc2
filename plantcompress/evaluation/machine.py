"""Describe the machine on which latency is measured."""

import platform
from pathlib import Path

from plantcompress.concurrency import get_cpu_count
from plantcompress.formats.report import MachineInfo

DEVICE_TREE_MODEL_FILE = Path("/proc/device-tree/model")


def describe_machine(threads: int, runtime: str, name: str | None = None) -> MachineInfo:
    """Describe this machine. `name` defaults to the board model on devices such as a Raspberry Pi.

    The hostname is never used, because reports are shared.
    """
    from cpuinfo import get_cpu_info

    board_model = ""
    if DEVICE_TREE_MODEL_FILE.is_file():
        board_model = DEVICE_TREE_MODEL_FILE.read_text().strip("\0")
    return MachineInfo(
        name=name or board_model,
        processor=get_cpu_info().get("brand_raw", platform.machine()),
        system=f"{platform.system()} {platform.machine()}",
        cores=get_cpu_count(),
        runtime=runtime,
        threads=threads,
    )
