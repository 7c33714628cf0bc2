"""A search's budget on the deployed file, and the limits on estimates that pruning and selection use."""

import math
from dataclasses import asdict, dataclass

from plantcompress.evaluation.benchmark import benchmark_interleaved
from plantcompress.evaluation.onnx_profile import profile_onnx_model
from plantcompress.formats.report import ModelResult
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.pipeline.measurement import export_architecture
from plantcompress.recipe.schema import CheckSpec

# The report benchmarks the file again, so the latency needs a margin for measurement noise.
LATENCY_MARGIN = 1.15
# A tightened limit undershoots by these factors, so that the next attempt is likely to meet the budget.
SIZE_UNDERSHOOT = 0.97
GFLOPS_UNDERSHOOT = 0.9


@dataclass(frozen=True, kw_only=True)
class ModelLimits:
    """Limits in bytes and in GFLOPs for one image, named as the keys of `prune`. Infinity means no limit."""

    max_size: float = math.inf
    max_ram: float = math.inf
    max_gflops: float = math.inf

    def get_stage_values(self) -> dict[str, float]:
        return {key: limit for key, limit in asdict(self).items() if limit < math.inf}


def compute_initial_limits(budget: CheckSpec) -> ModelLimits:
    """Convert `max_latency_ms` to GFLOPs at the speed of a float32 network, which is slower than int8."""
    max_gflops = budget.max_gflops or math.inf
    if budget.max_latency_ms:
        content = export_architecture("leafnet2-s", image_size=64)
        (latency,) = benchmark_interleaved([OnnxRuntimeSession(content)])
        gflops_per_ms = profile_onnx_model(content).gflops / latency.latency_ms
        max_gflops = min(max_gflops, gflops_per_ms * budget.max_latency_ms)
    return ModelLimits(
        max_size=budget.max_size or math.inf, max_ram=budget.max_ram or math.inf, max_gflops=max_gflops
    )


def tighten_limits(limits: ModelLimits, budget: CheckSpec, result: ModelResult) -> ModelLimits | None:
    """Return `limits` reduced by how much `result` exceeds `budget`, or None if it is within `budget`."""
    size_ratio = result.size_bytes / (budget.max_size or math.inf)
    ram_ratio = (result.ram_bytes or result.peak_activation_bytes or 0) / (budget.max_ram or math.inf)
    gflops_ratio = result.gflops / (budget.max_gflops or math.inf)
    latency_ratio = LATENCY_MARGIN * result.latency_ms / (budget.max_latency_ms or math.inf)
    compute_ratio = max(gflops_ratio, latency_ratio)
    if max(size_ratio, ram_ratio, compute_ratio) <= 1:
        return None

    max_gflops = limits.max_gflops
    if compute_ratio > 1:
        # Part of the latency is constant, so the GFLOPs must decrease by a larger factor than the latency.
        max_gflops = GFLOPS_UNDERSHOOT * result.gflops / compute_ratio**2
    return ModelLimits(
        max_size=_tighten_byte_limit(limits.max_size, size_ratio),
        max_ram=_tighten_byte_limit(limits.max_ram, ram_ratio),
        max_gflops=max_gflops,
    )


def _tighten_byte_limit(limit: float, ratio: float) -> float:
    return math.floor(SIZE_UNDERSHOOT * limit / ratio) if ratio > 1 else limit
