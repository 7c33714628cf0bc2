"""Measure latency, throughput and energy of inference sessions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plantcompress.formats.report import SpeedMetrics
from plantcompress.images import ImageArray
from plantcompress.inference.session import INFERENCE_BATCH_SIZE, InferenceSession

# A round gives each session one time slice.
DEFAULT_ROUND_COUNT = 15
TARGET_ROUND_SECONDS = 0.25
MIN_TIME_SLICE_SECONDS = 0.004
MAX_TIME_SLICE_SECONDS = 0.02
THROUGHPUT_TIME_SLICE_COUNT = 5
ENERGY_MEASUREMENT_SECONDS = 1.0


@dataclass(frozen=True)
class LatencyStats:
    """The timing of one session at batch size 1."""

    latency_ms: float
    """Median wall-clock time of a call."""
    latency_p95_ms: float
    cpu_ms: float
    """Mean process CPU time of a call."""
    rounds_ms: list[float]
    """Median wall-clock time of a call in each round."""


@dataclass(frozen=True)
class _TimeSlice:
    latencies_ms: list[float]
    cpu_seconds: float


def benchmark_interleaved(
    sessions: Sequence[InferenceSession], rounds: int = DEFAULT_ROUND_COUNT
) -> list[LatencyStats]:
    """Measure each session's latency in round-robin order, so that background load affects all equally."""
    inputs = [_create_random_images(session, count=1) for session in sessions]
    slice_seconds = _compute_time_slice_seconds(len(sessions))
    slices_by_session: list[list[_TimeSlice]] = [[] for _ in sessions]
    for _ in range(rounds):
        for session, images, time_slices in zip(sessions, inputs, slices_by_session, strict=True):
            time_slices.append(_run_time_slice(session, images, slice_seconds))
    return [_summarize_time_slices(time_slices) for time_slices in slices_by_session]


def measure_speed(sessions: Sequence[InferenceSession]) -> list[SpeedMetrics]:
    """Measure the latency, throughput and energy of each session."""
    speeds = []
    for session, latency in zip(sessions, benchmark_interleaved(sessions), strict=True):
        throughput_seconds = THROUGHPUT_TIME_SLICE_COUNT * _compute_time_slice_seconds(len(sessions))
        speed = SpeedMetrics(
            latency_ms=latency.latency_ms,
            latency_p95_ms=latency.latency_p95_ms,
            cpu_ms=latency.cpu_ms,
            throughput_per_s=_measure_throughput(session, throughput_seconds),
            energy_mj=_measure_energy_mj(session),
        )
        speeds.append(speed)
    return speeds


def _create_random_images(session: InferenceSession, count: int) -> ImageArray:
    shape = (count, session.image_size, session.image_size, 3)
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def _compute_time_slice_seconds(session_count: int) -> float:
    """Shorten the slice as `session_count` grows, which keeps the slices of one round close in time."""
    return max(MIN_TIME_SLICE_SECONDS, min(MAX_TIME_SLICE_SECONDS, TARGET_ROUND_SECONDS / session_count))


def _run_time_slice(session: InferenceSession, images: ImageArray, min_seconds: float) -> _TimeSlice:
    # An untimed warm-up call loads the weights into the CPU cache.
    session.compute_logits(images)
    cpu_start_time = time.process_time()
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < min_seconds:
        session.compute_logits(images)
        timestamps.append(time.perf_counter())
    cpu_seconds = time.process_time() - cpu_start_time
    return _TimeSlice(latencies_ms=(1000 * np.diff(timestamps)).tolist(), cpu_seconds=cpu_seconds)


def _summarize_time_slices(time_slices: list[_TimeSlice]) -> LatencyStats:
    latencies_ms = np.concatenate([time_slice.latencies_ms for time_slice in time_slices])
    cpu_seconds = sum(time_slice.cpu_seconds for time_slice in time_slices)
    median_ms, p95_ms = np.percentile(latencies_ms, [50, 95]).tolist()
    return LatencyStats(
        latency_ms=median_ms,
        latency_p95_ms=p95_ms,
        cpu_ms=1000 * cpu_seconds / len(latencies_ms),
        rounds_ms=[float(np.median(time_slice.latencies_ms)) for time_slice in time_slices],
    )


def _run_inference_loop(session: InferenceSession, batch_size: int, min_seconds: float) -> tuple[int, float]:
    """Run batches for at least `min_seconds`. Return the image count and the elapsed seconds."""
    images = _create_random_images(session, batch_size)
    image_count = 0
    elapsed_seconds = 0.0
    start_time = time.perf_counter()
    while elapsed_seconds < min_seconds:
        image_count += len(session.compute_logits(images))
        elapsed_seconds = time.perf_counter() - start_time
    return image_count, elapsed_seconds


def _measure_throughput(session: InferenceSession, min_seconds: float) -> float:
    """Return images per second at `INFERENCE_BATCH_SIZE`, after one warm-up batch."""
    session.compute_logits(_create_random_images(session, INFERENCE_BATCH_SIZE))
    image_count, elapsed_seconds = _run_inference_loop(session, INFERENCE_BATCH_SIZE, min_seconds)
    return image_count / elapsed_seconds


def _measure_energy_mj(session: InferenceSession) -> float | None:
    """Return the CPU packages' energy per image in millijoules, idle power included.

    The result is None where the RAPL counters cannot be read.
    """
    try:
        from pyJoules.device.rapl_device import RaplDevice
        from pyJoules.exception import PyJoulesException
    except ImportError:
        return None
    try:
        device = RaplDevice()
        device.configure(RaplDevice.available_package_domains())
        start_counters = device.get_energy()
        if not start_counters:
            return None
        image_count, _ = _run_inference_loop(session, batch_size=1, min_seconds=ENERGY_MEASUREMENT_SECONDS)
        end_counters = device.get_energy()
    except OSError, PyJoulesException:
        return None
    microjoules = [end - start for start, end in zip(start_counters, end_counters, strict=True)]
    # An unchanged counter is not implemented by the hardware, and a decreased one has overflowed.
    if min(microjoules) <= 0:
        return None
    return sum(microjoules) / 1000 / image_count
