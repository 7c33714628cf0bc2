"""Turn off the telemetry of dependencies, and the files that they would write to the home directory."""

import os

OPT_OUT_VARIABLES = {
    # ONNX Runtime stores a device identifier, and queues events that include the interpreter's path.
    "ORT_DISABLE_TELEMETRY": "1",
    # `import openvino` posts an event to an analytics host.
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    # Also covers hf-xet, transformers, and the environment details in the User-Agent of a download.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Level 6 disables the neural-compressor logger that creates ~/.habana_logs on import.
    "LOG_LEVEL_INC": "6",
}


def disable_telemetry() -> None:
    """Set `OPT_OUT_VARIABLES` for this process and its children. A library reads them when it is imported."""
    os.environ.update(OPT_OUT_VARIABLES)
