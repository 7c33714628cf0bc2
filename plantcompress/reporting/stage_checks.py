"""Check a model against the limits of the stage that built it, and for classes that its parent knew."""

from plantcompress.formats.report import CollapsedClass, ModelResult, PruningSummary, QuantizationSummary
from plantcompress.reporting.checks import EPSILON, CheckResult, check_budget


def check_stage_limits(model: ModelResult) -> list[CheckResult]:
    """Return a result for each limit of a `prune` or `quantize` stage, and a failure for each collapse."""
    results = []
    if model.quantization is not None:
        results += _check_quantization(model, model.quantization)
    if model.pruning is not None:
        results.append(_check_pruning_drop(model.name, model.pruning))
    return results + [_describe_collapse(model, collapsed) for collapsed in model.collapsed_classes]


def _check_quantization(model: ModelResult, quantization: QuantizationSummary) -> list[CheckResult]:
    detail = _describe_val_drop(quantization.val_drop, quantization.max_drop)
    if not quantization.held:
        detail = f"none of {quantization.trials} trials met `max_drop`; in the best, {detail}"
    results = [CheckResult(model.name, "max_drop", quantization.held, detail)]
    if quantization.max_size is not None:
        results.append(check_budget(model.name, "max_size", model.size_bytes, quantization.max_size))
    if quantization.max_ram is not None:
        results.append(check_budget(model.name, "max_ram", model.ram_bytes, quantization.max_ram))
    return results


def _check_pruning_drop(model_name: str, pruning: PruningSummary) -> CheckResult:
    detail = _describe_val_drop(pruning.val_drop, pruning.max_drop)
    return CheckResult(model_name, "max_drop", pruning.val_drop - pruning.max_drop <= EPSILON, detail)


def _describe_collapse(model: ModelResult, collapsed_class: CollapsedClass) -> CheckResult:
    detail = (
        f'the recall of class "{collapsed_class.name}" fell from {collapsed_class.parent_recall:.1%} in '
        f"its last trained ancestor to {collapsed_class.recall:.1%}, on {collapsed_class.image_count} "
        "validation and test images. Compress less, increase `epochs`, or set `allow_collapse: true`"
    )
    return CheckResult(model.name, "class_collapse", passed=False, detail=detail)


def _describe_val_drop(val_drop: float, max_drop: float) -> str:
    """Return the detail of a `max_drop` check. Both arguments are fractions."""
    return (
        f"validation accuracy (or macro recall, if it fell more) changed by {-100 * val_drop:+z.2f} points, "
        f"with a drop of {100 * max_drop:g}% allowed"
    )
