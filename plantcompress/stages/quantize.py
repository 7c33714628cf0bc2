"""The `quantize` stage: find the fastest precision plan whose deployed file keeps validation accuracy."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import fx

from plantcompress.concurrency import map_in_threads
from plantcompress.console import log_status
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.evaluation.metrics import get_session_labels, predict_dataset
from plantcompress.export.onnx_export import export_onnx
from plantcompress.formats.report import EpochMetrics, QuantizationSummary, StageRecord
from plantcompress.images import ImageArray
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import INFERENCE_BATCH_SIZE, FloatArray
from plantcompress.models.model import Model
from plantcompress.quantization.divergence import (
    DIVERGENCE_PER_DROP,
    compute_divergence,
    compute_tuning_loss,
    sample_divergence_images,
)
from plantcompress.quantization.graph import PrecisionPlan
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner
from plantcompress.quantization.quantizer import FakeQuantizedModule
from plantcompress.quantization.state import PARAMETER_VALUE_PREFIX
from plantcompress.quantization.tuner import ACCURACY_EPSILON, tune_precision
from plantcompress.quantization.unfolding import unfold_parameters
from plantcompress.recipe.config import QuantizeConfig, TrainingConfig
from plantcompress.stages.context import StageContext, StageOutput, sample_calibration_batches
from plantcompress.stages.footprint import compute_calibrated_size
from plantcompress.stages.validation import ExportedModel
from plantcompress.targets import TARGETS, Target


@dataclass(frozen=True, kw_only=True)
class QuantizationTrial:
    """The result of one precision plan. `accuracy_drop` is that of `StageContext.compute_val_drop`."""

    model: Model
    history: list[EpochMetrics]
    exported: ExportedModel
    accuracy_drop: float
    has_met_max_drop: bool


@dataclass(frozen=True)
class DivergenceEstimator:
    """Compares quantized files with the float graph of `planner`, on unlabeled validation images."""

    planner: MixedPrecisionPlanner
    context: StageContext

    @cached_property
    def _batches(self) -> list[ImageArray]:
        val_images = self.context.dataset.get_eval_images("val", self.planner.model.metadata.image_size)
        images = sample_divergence_images(val_images)
        return np.split(images, range(INFERENCE_BATCH_SIZE, len(images), INFERENCE_BATCH_SIZE))

    @cached_property
    @torch.no_grad()
    def _float_logits(self) -> FloatArray:
        inputs = (self.planner.model.normalize_images(batch).contiguous() for batch in self._batches)
        return torch.cat([self.planner.graph(batch) for batch in inputs]).numpy()

    def estimate_divergence(self, exported: ExportedModel) -> float:
        session = OnnxRuntimeSession(exported.content)
        calibrated_logits = np.concatenate(list(map_in_threads(session.compute_logits, self._batches)))
        temperature = exported.model.metadata.calibration_temperature or 1
        return compute_divergence(self._float_logits, calibrated_logits * temperature)


def run_quantize_stage(config: QuantizeConfig, context: StageContext) -> StageOutput:
    """Quantize the parent with the first plan whose drop and divergence `max_drop` allows, or the best."""
    assert context.parent is not None
    batches = [
        images
        for images, _ in sample_calibration_batches(context.dataset, context.parent, balance=config.balance)
    ]
    target = TARGETS[config.target]
    planner = MixedPrecisionPlanner(context.parent, config.method, batches)
    plans = _list_candidate_plans(planner, target, config.max_size)
    # The tuner evaluates the plans in order, so `trials[index]` is the result of `plans[index]`.
    trials: list[QuantizationTrial] = []
    estimator = DivergenceEstimator(planner, context)
    max_divergence = DIVERGENCE_PER_DROP * config.max_drop
    notes: list[str] = []

    def measure_tuning_loss(model: Model) -> float:
        trial = _run_trial(model, config, context, trial_index=len(trials))
        trials.append(trial)
        # Training and int4 weights change predictions by design, and no fallback reverses that.
        has_fallback = len(plans) > 1 and config.qat is None and not model.metadata.int4_layers
        divergence = 0.0
        if has_fallback and trial.has_met_max_drop and max_divergence < 1:
            divergence = estimator.estimate_divergence(trial.exported)
        if divergence > max_divergence:
            notes.append(
                f"Trial {len(trials)} met `max_drop`, but changed an estimated {divergence:.1%} of the "
                f"predictions. The limit is {max_divergence:.1%}, {DIVERGENCE_PER_DROP} times `max_drop`."
            )
            log_status(f"{context.name}: {notes[-1]}")
        return compute_tuning_loss(trial.accuracy_drop, divergence, trial.has_met_max_drop)

    best_plan = tune_precision(
        planner.graph,
        plans,
        quantize_graph=partial(_quantize_within_size, planner, target=target, max_size=config.max_size),
        measure_loss=measure_tuning_loss,
        max_drop=config.max_drop,
    )
    best_trial = trials[plans.index(best_plan)]
    float_layers = [name for name in best_plan if best_plan[name] != planner.fastest_plan[name]]
    summary = QuantizationSummary(
        method=_get_effective_method(config, best_plan),
        int8_share=planner.compute_int8_fraction(best_plan),
        float_layers=_get_module_names(float_layers),
        narrow_layers=_get_module_names(best_trial.model.metadata.int4_layers),
        val_drop=best_trial.accuracy_drop,
        max_drop=config.max_drop,
        max_size=config.max_size,
        max_ram=config.max_ram,
        held=best_trial.has_met_max_drop,
        trials=len(trials),
    )
    record = StageRecord(history=best_trial.history, quantization=summary, notes=notes[:1])
    return StageOutput(model=best_trial.model, record=record, exported=best_trial.exported)


def _list_candidate_plans(
    planner: MixedPrecisionPlanner, target: Target, max_size: int | None
) -> list[PrecisionPlan]:
    """Return the plans to tune. With `max_size`, omit those that store more float weights than the first."""
    if target.is_full_integer:
        return [planner.fastest_plan]
    plans = planner.list_precision_plans()
    if not max_size:
        return plans
    int8_fraction = planner.compute_int8_fraction(plans[0])
    return [plan for plan in plans if planner.compute_int8_fraction(plan) == int8_fraction]


def _quantize_within_size(
    planner: MixedPrecisionPlanner,
    graph: fx.GraphModule,
    plan: PrecisionPlan,
    target: Target,
    max_size: int | None,
) -> Model:
    """Quantize with int4 weights only where `max_size` (bytes) requires; everywhere if it is infeasible."""
    int8_model = planner.quantize_model(graph, plan)
    if not max_size:
        return int8_model
    savings = planner.estimate_int4_savings(plan)
    min_size = compute_calibrated_size(export_onnx(int8_model), target) - sum(savings.values())
    spare_bytes = max_size - min_size
    int4_layers = list(savings)
    # Start with every layer in int4, and restore int8 to the most sensitive layers first.
    for name in reversed(savings):
        if savings[name] <= spare_bytes:
            spare_bytes -= savings[name]
            int4_layers.remove(name)
    return planner.quantize_model(graph, plan, int4_layers)


def _run_trial(
    model: Model, config: QuantizeConfig, context: StageContext, trial_index: int
) -> QuantizationTrial:
    """Train the quantized `model` if `config.qat` is set, export it, and measure its accuracy drop."""
    history: list[EpochMetrics] = []
    if config.qat is not None:
        model, history = _run_qat(model, config.qat, context, trial_index)
    exported = context.export_and_validate(model, config)
    if TARGETS[config.target].is_full_integer:
        exported = _validate_on_target(exported, TARGETS[config.target], context)
    accuracy_drop = context.compute_val_drop(exported.val_correct, config.balance)
    log_status(
        f"{context.name}: trial {trial_index + 1}: "
        f"validation accuracy changed by {-100 * accuracy_drop:+z.2f} points."
    )
    return QuantizationTrial(
        model=model,
        history=history,
        exported=exported,
        accuracy_drop=accuracy_drop,
        has_met_max_drop=accuracy_drop <= config.max_drop + ACCURACY_EPSILON,
    )


def _validate_on_target(exported: ExportedModel, target: Target, context: StageContext) -> ExportedModel:
    """Return `exported` with the validation results of the deployed file in its own runtime."""
    session = create_backend(target).create_session(exported.content)
    images = context.dataset.get_eval_images("val", session.image_size)
    predicted = predict_dataset(session, images, f"{context.name}: validating in {target.runtime}").predicted
    val_correct = predicted == get_session_labels(session, images, context.dataset.name)
    return replace(exported, val_correct=val_correct, scored_in=target.runtime)


def _run_qat(
    model: Model, config: TrainingConfig, context: StageContext, trial_index: int
) -> tuple[Model, list[EpochMetrics]]:
    """Run quantization-aware training in float32 with fixed qparams. Return the model and the history."""
    network = FakeQuantizedModule(model)
    trainer = context.create_trainer(replace(config, precision="float32"), phase=trial_index)
    history = trainer.train(model.update(network))
    parameters = network.get_quantized_parameters()
    trained_values = {PARAMETER_VALUE_PREFIX + name: value for name, value in parameters.items()}
    # The float network is what a later stage gets as its parent or teacher.
    model = model.update(unfold_parameters(model, parameters))
    return replace(model, quantization_state=model.quantization_state | trained_values), history


def _get_effective_method(config: QuantizeConfig, plan: PrecisionPlan) -> str:
    """Return the method that the report shows: "qat", "ptq", or "weights" if no arithmetic is int8."""
    if config.qat is not None:
        return "qat"
    return "ptq" if "int8" in plan.values() else "weights"


def _get_module_names(weight_names: list[str]) -> list[str]:
    return [name.removesuffix(".weight") for name in weight_names]
