"""The time that a training run has used, and the position in its schedule that follows from it."""

import time

import torch

from plantcompress.training.distributed import DistributedContext

# Optional work between epochs is skipped while it has taken more than this fraction of the elapsed time.
MAX_OVERHEAD_FRACTION = 0.04


class TrainingClock:
    """Counts the seconds of one run of the loop, from the `elapsed_seconds` of an interrupted run.

    The time advances only in `update`. With `max_seconds`, every rank then has the time of rank 0, so all
    ranks use the same learning rate and stop in the same step.
    """

    def __init__(
        self,
        total_steps: int,
        max_seconds: float | None,
        distributed: DistributedContext,
        elapsed_seconds: float = 0.0,
    ) -> None:
        self.total_steps = total_steps
        self.max_seconds = max_seconds
        self.distributed = distributed
        self.elapsed_seconds = elapsed_seconds
        self._start_time = time.monotonic() - elapsed_seconds

    @property
    def is_expired(self) -> bool:
        return self.max_seconds is not None and self.elapsed_seconds >= self.max_seconds

    def update(self) -> float:
        """Read the time, and return the seconds since the previous call. Every rank must call it."""
        previous_seconds = self.elapsed_seconds
        self.elapsed_seconds = time.monotonic() - self._start_time
        if self.max_seconds is not None:
            shared_seconds = torch.tensor(self.elapsed_seconds, dtype=torch.float64)
            self.distributed.broadcast_tensors([shared_seconds])
            self.elapsed_seconds = shared_seconds.item()
        return self.elapsed_seconds - previous_seconds

    def get_schedule_step(self, step: int) -> float:
        """Return the position of `step` in the schedule: the larger of it and the elapsed part."""
        if self.max_seconds is None:
            return step
        timed_step = self.total_steps * self.elapsed_seconds / self.max_seconds
        return max(step, min(timed_step, self.total_steps - 1))

    def can_afford_overhead(self, used_seconds: float) -> bool:
        """Return whether optional work that has taken `used_seconds` so far may run again."""
        return used_seconds <= MAX_OVERHEAD_FRACTION * self.elapsed_seconds
