"""The summary sentences that the terminal, Markdown and HTML renderings share."""

from plantcompress.evaluation.statistics import SIGNIFICANCE_LEVEL
from plantcompress.formats.report import AccuracyGain, DataSummary, ModelResult, QuantizationSummary, Report
from plantcompress.reporting.checks import check_not_constant
from plantcompress.reporting.class_metrics import find_majority_class, rank_tested_classes
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.lineage import list_teachers, select_headline_model, select_reference_model
from plantcompress.reporting.number_formats import format_interval, format_percent, format_size

MAX_LISTED_CLASSES = 60
MAX_LISTED_UNREADABLE_FILES = 20


def format_data_summary(data: DataSummary) -> str:
    """Return the dataset's description and its class counts by split, for the terminal.

    Only the `MAX_LISTED_CLASSES` classes with the fewest training images get a row.
    """
    # Each row is (class name, train count, val count, test count).
    rows = sorted(zip(data.classes, *data.counts.values(), strict=True), key=lambda row: row[1])
    listed_rows = rows[:MAX_LISTED_CLASSES]
    omitted_train_counts = [row[1] for row in rows[MAX_LISTED_CLASSES:]]

    lines = describe_dataset(data)
    lines.append("  " + "".join(f"{split:>7}" for split in data.counts))
    for class_name, *counts in sorted(listed_rows):
        cells = "".join(f"{count:7,}" for count in counts)
        lines.append(f"  {cells}  {class_name}")
    if omitted_train_counts:
        lines.append(
            f"  and {len(omitted_train_counts):,} classes with {omitted_train_counts[0]:,} to "
            f"{omitted_train_counts[-1]:,} training images each"
        )
    lines += [f"  unreadable: {file}" for file in data.unreadable[:MAX_LISTED_UNREADABLE_FILES]]
    return "\n".join(lines)


def describe_dataset(data: DataSummary) -> list[str]:
    """Return sentences on the dataset's size, its excluded images and its credit."""
    sentences = []
    if data.classes:
        split_sizes = ", ".join(f"{sum(counts):,} {split}" for split, counts in data.counts.items())
        sentences.append(f"{data.name}: {len(data.classes):,} classes; {split_sizes} images.")
    if data.unlabeled:
        sentences.append(f"Students were also trained on {data.unlabeled:,} unlabeled images.")
    if data.negatives:
        sentences.append(f"The outlier detector was fitted to reject {data.negatives:,} negative images.")
    if data.trained_on_left_out:
        sentences.append(
            f"{data.trained_on_left_out:,} validation and test images are training images of a loaded model, "
            "and were excluded."
        )
    if data.duplicates_left_out:
        sentences.append(
            f"{data.duplicates_left_out:,} training images are duplicates of validation or test images, "
            "and were excluded."
        )
    if data.unreadable:
        sentences.append(f"{len(data.unreadable):,} unreadable files were excluded.")
    if data.credit:
        sentences.append(data.credit)
    return sentences


def describe_data_source(data: DataSummary) -> list[str]:
    """Return sentences on the layout, the table columns, the fold, merged labels and skipped files."""
    sentences = []
    if data.layout:
        sentences.append(f"Layout: {data.layout}.")
    if data.columns:
        sentences.append(f"Columns: {', '.join(f'{role}={name}' for role, name in data.columns.items())}.")
    if data.fold is not None:
        sentences.append(f"Fold: {data.fold}.")
    if data.merged_labels:
        merges = ", ".join(f'"{label}" into "{name}"' for label, name in data.merged_labels.items())
        sentences.append(f"Merged labels: {merges}.")
    return sentences + [f"Skipped {count:,}: {reason}." for reason, count in data.skipped.items()]


def describe_result(report: Report) -> list[str]:
    """Return the headline: the deliverable's results, against the majority class and its teacher."""
    model = select_headline_model(report)
    if model.accuracy is None:
        return []
    sentences = [
        _describe_accuracy(report, model),
        _describe_baseline_and_classes(model, report.data),
        _describe_answered_images(model),
        _describe_comparison(report, model),
        _describe_deployed_file(report, model),
    ]
    if report.data.groups_across_splits:
        sentences.append(
            f"{report.data.groups_across_splits:,} groups cross the splits that the data defines, so test "
            "accuracy may be too high."
        )
    return [sentence for sentence in sentences if sentence]


def list_model_notes(report: Report) -> list[str]:
    """Return sentences on distillation gains, scoring runtimes, compression, and the stages' notes."""
    names = create_display_names(report.models)
    sentences = []
    for model in report.models:
        phrases = []
        if model.gain_over_control is not None:
            phrases.append(_describe_gain(model.gain_over_control))
        if model.target_file:
            phrases.append(
                f"its accuracy, size, RAM and latency are those of {model.target_file}, in the runtime "
                f"{model.scored_in}"
            )
        elif model.scored_in != "onnxruntime":
            phrases.append(f"scored in {model.scored_in}, not from its file in ONNX Runtime")
        if model.quantization is not None:
            phrases.append(_describe_quantization(model.quantization))
        sentences += [f"{names[model.name]}: {phrase}." for phrase in phrases]
    for note in dict.fromkeys(note for model in report.models for note in model.notes):
        model_names = ", ".join(names[model.name] for model in report.models if note in model.notes)
        sentences.append(f"{model_names}: {note}")
    return sentences


def describe_latency_setup(report: Report) -> str:
    """Return a sentence on how, and on which machine, latency was measured."""
    machine = report.machine
    name_prefix = f"{machine.name}, " if machine.name else ""
    return (
        f"Latency is the median for one image on {machine.format_thread_count()}: "
        f"{machine.runtime}, {name_prefix}{machine.processor}, {machine.system}, {machine.cores} cores."
    )


def describe_provenance(report: Report) -> list[str]:
    """Return sentences on the dataset and the machine, followed by the distinct licences."""
    licences = dict.fromkeys(licence for model in report.models for licence in model.licences)
    data_sentences = [*describe_dataset(report.data), *describe_data_source(report.data)]
    return [*data_sentences, describe_latency_setup(report), *licences]


def _describe_accuracy(report: Report, model: ModelResult) -> str:
    """Return the first sentence. It starts with the defect of a model that has learned nothing useful."""
    name = create_display_names(report.models)[model.name]
    result = f"a test accuracy of {format_percent(model.accuracy)}"
    if model.accuracy_interval:
        result += f" (95% interval {format_interval(model.accuracy_interval)})"
    result += f" and a size of {format_size(model.size_bytes)}"
    majority = find_majority_class(report.data)
    if check_not_constant(model, report.data.classes):
        return f"{name} is unusable: it predicts the same class for every test image. It has {result}."
    if majority and model.accuracy_interval and model.accuracy_interval[0] <= majority[1] < 1:
        return f"{name} is not significantly more accurate than the majority-class baseline. It has {result}."
    return f"{name} has {result}."


def _describe_baseline_and_classes(model: ModelResult, data: DataSummary) -> str:
    sentences = []
    majority = find_majority_class(data)
    if majority:
        class_name, accuracy = majority
        sentences.append(
            f'The majority-class baseline (always "{class_name}") is {format_percent(accuracy)}.'
        )
    classes = rank_tested_classes(model, data)
    if classes:
        worst = classes[0]
        sentences.append(
            f'Macro recall is {format_percent(model.macro_recall)}, and the worst class is "{worst.name}", '
            f"with a recall of {format_percent(worst.recall)} on {worst.test_count:,} test images."
        )
    return " ".join(sentences)


def _describe_answered_images(model: ModelResult) -> str:
    if model.answered_fraction is None:
        return ""
    if model.answered_accuracy is None:
        return "It marks every test image as unsure."
    return (
        f"It answers {format_percent(model.answered_fraction)} of the test images (the rest are unsure), and "
        f"{format_percent(model.answered_accuracy)} of those answers are correct."
    )


def _describe_deployed_file(report: Report, model: ModelResult) -> str:
    if not model.target_file:
        return ""
    size = format_size(model.size_bytes) + (" of flash" if model.scored_in == "c" else "")
    ram = f" and {format_size(model.ram_bytes)} of RAM" if model.ram_bytes else ""
    return f"For the target {report.target}, deploy {model.target_file}, which takes {size}{ram}."


def _describe_comparison(report: Report, model: ModelResult) -> str:
    reference = select_reference_model(report, model)
    if reference is None:
        return ""
    changes = [_format_ratio(reference.size_bytes / model.size_bytes, "smaller", "larger")]
    # A deployed file is timed in its own runtime, so that ratio would compare runtimes.
    if bool(model.target_file) == bool(reference.target_file):
        changes.append(_format_ratio(reference.latency_ms / model.latency_ms, "faster", "slower"))
    points = 100 * ((model.accuracy or 0) - (reference.accuracy or 0))
    if points > 0:
        accuracy_change = f"{points:.2f} points more accurate"
    elif points < 0:
        accuracy_change = f"{-points:.2f} points less accurate"
    else:
        accuracy_change = "equally accurate"
    name = create_display_names(report.models)[reference.name]
    if list_teachers(report, model):
        name = "its teacher" if name == "teacher" else f"its teacher, {name}"
    return (
        f"Compared with {name} ({format_percent(reference.accuracy)}), it is {', '.join(changes)} and "
        f"{accuracy_change}."
    )


def _format_ratio(ratio: float, word_above_one: str, word_below_one: str) -> str:
    if ratio >= 1:
        return f"{ratio:,.1f}x {word_above_one}"
    return f"{1 / ratio:,.1f}x {word_below_one}"


def _describe_gain(gain: AccuracyGain) -> str:
    if gain.p_value >= SIGNIFICANCE_LEVEL:
        effect = "had no statistically significant effect"
    elif gain.accuracy > 0:
        effect = "increased accuracy"
    else:
        effect = "decreased accuracy"
    return (
        f"distillation {effect} "
        f"({100 * gain.accuracy:+.2f} points against its control, McNemar's p = {gain.p_value:.2g})"
    )


def _describe_quantization(quantization: QuantizationSummary) -> str:
    description = f"{quantization.method}, with {quantization.int8_share:.1%} of the weights in int8"
    if quantization.narrow_layers:
        description += f" or, in {len(quantization.narrow_layers)} layers, int4"
    if quantization.float_layers:
        description += f"; layers that compute in float32: {', '.join(quantization.float_layers)}"
    return description
