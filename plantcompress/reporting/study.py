"""Present a sweep of teachers and students as a distillation study."""

from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting.display_names import create_display_names, remove_weights_tag
from plantcompress.reporting.number_formats import MISSING_VALUE, format_percent

STUDY_HEADINGS = ("Model", "Init", "Strategy", "Teacher", "Top-1", "Gain")
INITIALIZATION_BY_PRETRAINED = {True: "pretrained", False: "scratch", None: MISSING_VALUE}


def build_study_rows(report: Report) -> list[list[str]]:
    """Return rows under `STUDY_HEADINGS`: the teachers, then each control followed by its students.

    The result is empty if `report` has fewer than two students.
    """
    models_by_name = {model.name: model for model in report.models}
    students = [
        model for model in report.models if model.stage == "distill" and model.teacher in models_by_name
    ]
    if len(students) < 2:
        return []

    student_groups: dict[str | None, list[ModelResult]] = {}
    for student in students:
        student_groups.setdefault(student.control or student.arch, []).append(student)
    row_names = [student.teacher for student in students]
    for group in student_groups.values():
        for student in group:
            row_names += [student.control, student.name]

    models = [models_by_name[name] for name in dict.fromkeys(row_names) if name in models_by_name]
    return [_build_row(model, models_by_name.get(model.teacher or ""), report) for model in models]


def select_compared_models(models: list[ModelResult]) -> dict[str, ModelResult]:
    """Return the student with the highest validation accuracy, its control and its teacher.

    The keys are plot titles of the form "ROLE: ARCHITECTURE".
    """
    students = [model for model in models if model.stage == "distill" and model.teacher]
    if not students:
        return {}
    best_student = max(students, key=lambda model: model.val_accuracy or 0)
    names_by_role = {
        "no teacher": best_student.control,
        "distilled": best_student.name,
        "teacher": best_student.teacher,
    }
    models_by_name = {model.name: model for model in models}
    models_by_title = {}
    for role, name in names_by_role.items():
        if name in models_by_name:
            model = models_by_name[name]
            models_by_title[f"{role}: {remove_weights_tag(str(model.arch))}"] = model
    return models_by_title


def select_embedded_models(report: Report) -> dict[str, ModelResult]:
    """Apply `select_compared_models` to the models that have a t-SNE embedding."""
    return select_compared_models([model for model in report.models if model.embedding])


def _build_row(model: ModelResult, teacher: ModelResult | None, report: Report) -> list[str]:
    if model.frozen:
        strategy = "linear probe"
    elif teacher is not None:
        strategy = "distill"
    else:
        strategy = "fine-tune"
    gain = model.gain_over_control
    return [
        _format_model_title(model, report),
        model.parent or INITIALIZATION_BY_PRETRAINED[model.pretrained],
        strategy,
        _format_model_title(teacher, report) if teacher else MISSING_VALUE,
        format_percent(model.accuracy),
        f"{100 * gain.accuracy:+.2f} (p = {gain.p_value:.2g})" if gain else MISSING_VALUE,
    ]


def _format_model_title(model: ModelResult, report: Report) -> str:
    """Return the architecture and parameter count, with the model's name if two rows would be ambiguous."""
    row_keys = [_get_row_key(other) for other in report.models]
    is_unique = row_keys.count(_get_row_key(model)) == 1
    title = (
        remove_weights_tag(str(model.arch)) if is_unique else create_display_names(report.models)[model.name]
    )
    return f"{title} ({model.params / 1e6:.3g} M)"


def _get_row_key(model: ModelResult) -> tuple[object, ...]:
    return model.arch, model.pretrained, model.frozen, model.teacher, model.stage
