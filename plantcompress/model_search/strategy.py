"""The steps of a search: a first usable model, a teacher and trials if time allows, then full training.

Every training stage has `max_seconds`, so its schedule completes on time whatever the machine's speed.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plantcompress.console import log_status, log_warning
from plantcompress.errors import InfeasibleBudgetError, WeightsDownloadError
from plantcompress.model_search.budget import tighten_limits
from plantcompress.model_search.incremental_recipe import IncrementalRecipe
from plantcompress.model_search.search_space import TEACHER_ARCH, Candidate, SearchSpace
from plantcompress.pipeline.defaults import DEFAULT_FEATURE_WEIGHT
from plantcompress.recipe.schema import CheckSpec

FIRST_MODEL_NAME = "first"
TRAINED_MODEL_NAME = "student"
FINAL_MODEL_NAME = "best"
INITIAL_MODEL_NAME = "yours"
TEACHER_NAME = "teacher"

# Fractions of the time that remains when each step starts.
TRIAL_TIME_FRACTION = 0.06
MAX_TRIAL_OVERHEAD_FRACTION = 0.15
TEACHER_TIME_FRACTION = 0.5
REFIT_TIME_FRACTION = 0.3
MIN_TRAINING_SECONDS = 1.0
# Durations as multiples of the measured time to export and evaluate a packaged network.
IMAGENET_TRIAL_OVERHEAD = 6
TEACHER_OVERHEAD = 2
REPORT_OVERHEAD = 1

# The final training runs for at most this multiple of the default epochs.
MAX_EPOCH_MULTIPLIER = 5
# With the default decay, the teacher's linear probe overfits noisy labels.
TEACHER_WEIGHT_DECAY = 3
PRUNE_ROUND_TO = 8
MAX_PRUNE_RATIO = 0.99
MAX_REFIT_COUNT = 3
MAX_QUANTIZATION_DROP = 0.03
# An initial model that exceeds the limits by more than this factor is only a teacher.
MAX_INITIAL_MODEL_LIMIT_RATIO = 4


@dataclass(frozen=True)
class Trial:
    """The model `name`: `candidate` after brief training, and pruned to the limits."""

    name: str
    candidate: Candidate


class ModelSearch:
    """Adds stages to `recipe`, which builds them immediately. `deadline` is a `time.monotonic` value."""

    def __init__(
        self, recipe: IncrementalRecipe, space: SearchSpace, budget: CheckSpec, deadline: float
    ) -> None:
        self.teacher_description = "none"
        self._recipe = recipe
        self._space = space
        self._budget = budget
        self._deadline = deadline
        self._limits = space.limits
        self._trials: list[Trial] = []
        self._distillation_values: dict[str, Any] = {}
        self._has_uncached_views = False
        self._stage_overhead_seconds = 0.0
        self._quantization_seconds = 0.0
        self._is_smallest = False

    def build_first_model(self, student: Candidate) -> None:
        """Train `student` briefly and quantize it, which also measures the fixed costs of those stages."""
        self.run_trial(student)
        start_time = time.monotonic()
        self._add_quantize_stage(FIRST_MODEL_NAME, self._trials[0].name)
        self._quantization_seconds = time.monotonic() - start_time
        # A quantize stage calibrates, exports and evaluates, in about equal parts.
        self._stage_overhead_seconds = self._quantization_seconds / 2

    def load_initial_model(self, candidate: Candidate, directory: Path) -> None:
        """Make the user's model the teacher, and also a trial unless it far exceeds the limits."""
        self._recipe.add_stage("load", INITIAL_MODEL_NAME, {"weights": str(directory)})
        self._distillation_values = {"teacher": INITIAL_MODEL_NAME, "views": 1}
        self._has_uncached_views = True
        self.teacher_description = f"{INITIAL_MODEL_NAME} ({candidate.arch})"
        if candidate.compute_limit_ratio(self._limits) <= MAX_INITIAL_MODEL_LIMIT_RATIO:
            trial = Trial(f"trial-{INITIAL_MODEL_NAME}", candidate)
            self._add_prune_stage(trial.name, Trial(INITIAL_MODEL_NAME, candidate), TRIAL_TIME_FRACTION)
            self._trials.append(trial)

    def run_trial(self, student: Candidate) -> None:
        trial = Trial(f"trial-{student.name}", student)
        if student.needs_pruning(self._limits):
            # Channel importance needs a trained head.
            probe = Trial(f"probe-{student.name}", student)
            self._recipe.add_stage("train", probe.name, student.get_stage_values() | {"freeze": "encoder"})
            self._add_prune_stage(trial.name, probe, TRIAL_TIME_FRACTION)
        else:
            values = student.get_stage_values() | self._get_schedule_values(student, TRIAL_TIME_FRACTION)
            self._recipe.add_stage("train", trial.name, values)
        self._trials.append(trial)

    def run_further_trials(self, students: list[Candidate]) -> None:
        """Try each of `students` whose fixed costs are small beside the remaining time."""
        for student in students:
            stage_count = 2 if student.is_packaged else IMAGENET_TRIAL_OVERHEAD
            overhead_seconds = stage_count * self._stage_overhead_seconds
            if overhead_seconds > MAX_TRIAL_OVERHEAD_FRACTION * self._get_remaining_seconds():
                continue
            try:
                self.run_trial(student)
            except WeightsDownloadError as error:
                log_warning(f"Continuing without {student.name}. {error}")

    def train_teacher(self) -> None:
        """Fit a DINOv2-S probe if time allows, and distill from it if it beats every trial."""
        trial = self.select_trial()
        overhead_seconds = TEACHER_OVERHEAD * self._stage_overhead_seconds
        encoding_seconds = TEACHER_TIME_FRACTION * self._get_remaining_seconds() - overhead_seconds
        teacher = self._space.select_teacher(trial.candidate, encoding_seconds)
        if teacher is None:
            return
        values = {"arch": TEACHER_ARCH, "image_size": teacher.image_size, "freeze": "encoder"}
        values["weight_decay"] = TEACHER_WEIGHT_DECAY
        try:
            self._recipe.add_stage("train", TEACHER_NAME, values)
        except WeightsDownloadError as error:
            log_warning(f"Continuing without a teacher. {error}")
            return
        if self._recipe.compute_val_score(TEACHER_NAME) > self._recipe.compute_val_score(trial.name):
            # The probe has cached the first view.
            self._has_uncached_views = teacher.view_count > 1
            self._distillation_values = {"teacher": TEACHER_NAME, "views": teacher.view_count}
            self.teacher_description = f"{TEACHER_ARCH} at {teacher.image_size} px"

    def select_trial(self) -> Trial:
        return max(self._trials, key=lambda trial: self._recipe.compute_val_score(trial.name))

    def train_and_quantize(self, trial: Trial) -> None:
        """Train `trial` for the remaining time, and quantize the better of the two models to the budget."""
        candidate = trial.candidate
        log_status(
            f"Selected {candidate.arch} at {candidate.image_size} px; teacher: {self.teacher_description}."
        )
        if self._has_uncached_views:
            # `max_seconds` excludes the teacher's passes, so a short stage caches them first.
            self._add_training_stage("trial-distilled", trial, TRIAL_TIME_FRACTION)
            trial = Trial("trial-distilled", candidate)
        self._add_training_stage(TRAINED_MODEL_NAME, trial, time_fraction=1)
        parent = Trial(max(TRAINED_MODEL_NAME, trial.name, key=self._recipe.compute_val_score), candidate)

        self._add_quantize_stage(FINAL_MODEL_NAME, parent.name)
        for refit_index in range(1, MAX_REFIT_COUNT + 1):
            limits = tighten_limits(self._limits, self._budget, self._recipe.measure_last_model())
            if limits is None or self._is_smallest:
                return
            self._limits = limits
            self._recipe.remove_last_stage()
            self._add_prune_stage(f"refit-{refit_index}", parent, REFIT_TIME_FRACTION)
            parent = Trial(f"refit-{refit_index}", candidate)
            self._add_quantize_stage(FINAL_MODEL_NAME, parent.name)

    def _get_remaining_seconds(self) -> float:
        """Return the time before the deadline, less the export, quantization and report that end a search."""
        reserved_seconds = self._quantization_seconds + (1 + REPORT_OVERHEAD) * self._stage_overhead_seconds
        return self._deadline - time.monotonic() - reserved_seconds

    def _get_schedule_values(self, candidate: Candidate, time_fraction: float) -> dict[str, Any]:
        """Return the keys that train `candidate` for `time_fraction` of the remaining time."""
        defaults = self._recipe.resolve_training_defaults(candidate.get_stage_values())
        max_seconds = max(MIN_TRAINING_SECONDS, time_fraction * self._get_remaining_seconds())
        return {"epochs": MAX_EPOCH_MULTIPLIER * defaults.epochs, "max_seconds": round(max_seconds, 1)}

    def _add_training_stage(self, name: str, parent: Trial, time_fraction: float) -> None:
        values = {"from": parent.name} | self._get_schedule_values(parent.candidate, time_fraction)
        if self._distillation_values:
            values |= self._distillation_values | {"feature_weight": DEFAULT_FEATURE_WEIGHT}
        self._recipe.add_stage("distill" if self._distillation_values else "train", name, values)

    def _add_prune_stage(self, name: str, parent: Trial, time_fraction: float) -> None:
        """Prune `parent` to the limits and fine-tune it. If they are infeasible, prune as far as possible."""
        values = {"from": parent.name, "round_to": PRUNE_ROUND_TO, "scope": "global", "soft_weight": 0}
        # A trial trains briefly, so it may lose a class that full training recovers.
        values |= {"allow_collapse": True} | self._get_schedule_values(parent.candidate, time_fraction)
        try:
            self._recipe.add_stage("prune", name, values | (self._limits.get_stage_values() or {"ratio": 0}))
        except InfeasibleBudgetError:
            self._recipe.add_stage("prune", name, values | {"ratio": MAX_PRUNE_RATIO})
            self._is_smallest = True

    def _add_quantize_stage(self, name: str, parent_name: str) -> None:
        values: dict[str, Any] = {"from": parent_name, "max_drop": MAX_QUANTIZATION_DROP}
        if name == FIRST_MODEL_NAME:
            # Only the final model may fail the run, and one quantization trial is enough here.
            values |= {"max_drop": 1, "allow_collapse": True}
        if self._budget.max_size:
            values["max_size"] = int(self._budget.max_size)
        self._recipe.add_stage("quantize", name, values)
