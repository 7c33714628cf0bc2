"""The `prune` stage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from plantcompress.errors import InfeasibleBudgetError
from plantcompress.formats.report import PruningSummary, StageRecord
from plantcompress.models.builder import validate_forward_pass
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import Model, count_parameters
from plantcompress.pruning.pruner import StructuredPruner
from plantcompress.recipe.config import PruneConfig, TrainingConfig
from plantcompress.stages.context import StageContext, StageOutput, sample_calibration_batches
from plantcompress.stages.footprint import estimate_footprint

IMPORTANCE_SAMPLE_COUNT = 128


@dataclass(frozen=True)
class Budget:
    """An upper limit on one cost of a model. `key` is the recipe key that sets it."""

    key: str
    limit: float
    compute_cost: Callable[[Model], float]


def run_prune_stage(config: PruneConfig, context: StageContext) -> StageOutput:
    """Prune the parent in `config.steps` rounds, each followed by distillation from the teacher."""
    parent = context.parent
    if parent is None:
        raise ValueError(f'The prune stage "{context.name}" requires `context.parent`.')
    budgets = _list_budgets(config)
    compute_relative_cost = partial(_compute_relative_cost, budgets)
    initial_relative_cost = compute_relative_cost(parent)
    record = StageRecord()

    model = parent
    for step in range(1, config.steps + 1):
        batches = sample_calibration_batches(
            context.dataset, model, IMPORTANCE_SAMPLE_COUNT, config.training.balance
        )
        pruner = StructuredPruner(model, config, batches)
        if step == 1:
            initial_widths = pruner.get_widths()
            _check_budgets_feasible(budgets, pruner, context.name)
        progress = step / config.steps
        if config.ratio is None:
            # The relative cost decreases geometrically and reaches 1 in the last round.
            model = pruner.prune_to_budget(compute_relative_cost, initial_relative_cost ** (1 - progress))
        else:
            model = pruner.prune_to_ratio(config.ratio * progress, initial_widths)
        validate_forward_pass(model)
        training_config = _get_step_config(config, step)
        record.history += context.create_trainer(training_config, phase=step).train(model)

    if config.ratio and count_parameters(model) == count_parameters(parent):
        record.notes.append(
            f"Nothing was pruned: at `ratio` {config.ratio:g}, every width rounds to its original value."
        )
    if config.max_drop is None:
        return StageOutput(model, record)
    exported = context.export_and_validate(model, config)
    val_drop = context.compute_val_drop(exported.val_correct, config.training.balance)
    record.pruning = PruningSummary(val_drop=val_drop, max_drop=config.max_drop)
    return StageOutput(model, record, exported)


def _list_budgets(config: PruneConfig) -> list[Budget]:
    estimate = partial(estimate_footprint, target_name=config.target)
    budgets = []
    if config.max_gflops:
        budgets.append(Budget("max_gflops", config.max_gflops, count_gflops))
    if config.max_params:
        budgets.append(Budget("max_params", config.max_params, count_parameters))
    if config.max_size:
        budgets.append(Budget("max_size", config.max_size, lambda model: estimate(model).size_bytes))
    if config.max_ram:
        budgets.append(Budget("max_ram", config.max_ram, lambda model: estimate(model).ram_bytes))
    return budgets


def _compute_relative_cost(budgets: list[Budget], model: Model) -> float:
    """Return the largest ratio of a cost to its limit. At 1 or below, `model` meets all `budgets`."""
    return max((budget.compute_cost(model) / budget.limit for budget in budgets), default=1)


def _check_budgets_feasible(budgets: list[Budget], pruner: StructuredPruner, stage_name: str) -> None:
    for budget in budgets:
        min_cost = budget.compute_cost(pruner.smallest_model)
        if min_cost > budget.limit:
            alternative = ", or reduce `image_size`" if budget.key in ("max_ram", "max_gflops") else ""
            raise InfeasibleBudgetError(
                f"{stage_name}: `{budget.key}` {budget.limit:g} is below {min_cost:.4g}, the minimum that "
                f"pruning can reach. Increase `{budget.key}`{alternative}."
            )


def _get_step_config(config: PruneConfig, step: int) -> TrainingConfig:
    """Return the training of round `step`, counted from 1. The rounds share `epochs` and `max_seconds`."""
    training = config.training
    epochs = training.epochs * step // config.steps - training.epochs * (step - 1) // config.steps
    if training.max_seconds is None or epochs == 0:
        return replace(training, epochs=epochs)
    return replace(training, epochs=epochs, max_seconds=training.max_seconds * epochs / training.epochs)
