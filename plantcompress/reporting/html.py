"""Render `report.html`, a self-contained page that makes no network request and holds no photo."""

from matplotlib.figure import Figure

from plantcompress.evaluation.statistics import find_pareto_front
from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting import class_tables, plots, study, summary, tables, tradeoff_plot
from plantcompress.reporting.class_metrics import build_confusion_matrix
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.lineage import list_lineage, select_headline_model
from plantcompress.reporting.number_formats import format_count
from plantcompress.reporting.templating import encode_data_uri, render_template


def render_html(report: Report) -> str:
    """Return `report.html`, with its plots embedded. Call it inside `plots.use_plot_style`."""
    model = select_headline_model(report)
    return render_template(
        "report.html",
        generator="plantcompress",
        title=report.recipe,
        study=study,
        summary=summary,
        tables=tables,
        format_count=format_count,
        report=report,
        model_name=create_display_names(report.models)[model.name],
        overview_table=tables.build_overview_table(report, find_pareto_front(report.models)),
        class_table=class_tables.build_class_table(report, model),
        confusion_table=class_tables.build_confusion_table(report, model),
        matrix=build_confusion_matrix(model, report.data),
        tradeoff_uris=_render_tradeoffs(report),
        confidence_uris=_render_confidence_plots(model),
        curve_uris=_render_training_curves(report, model),
        embedding_uris=_render_embeddings(report),
    )


def _render_tradeoffs(report: Report) -> dict[str, str]:
    return {
        title: _encode_plot(tradeoff_plot.plot_tradeoffs(report, (cost_metric,)))
        for cost_metric, title in tradeoff_plot.COST_AXIS_LABELS.items()
    }


def _render_confidence_plots(model: ModelResult) -> dict[str, str]:
    uris = {}
    if model.reliability:
        uris["reliability diagram"] = _encode_plot(plots.plot_reliability(model))
    if model.coverage_curve:
        uris["accuracy against coverage"] = _encode_plot(plots.plot_coverage(model))
    return uris


def _render_training_curves(report: Report, headline_model: ModelResult) -> dict[str, str]:
    display_names = create_display_names(report.models)
    # The lineage comes first, since only the first `plots.MAX_CURVE_COUNT` curves are drawn.
    models = [*list_lineage(report, headline_model), *report.models]
    models_by_name = {display_names[model.name]: model for model in models if model.history}
    if not models_by_name:
        return {}
    return {
        title: _encode_plot(plots.plot_training_curves(models_by_name, metric))
        for metric, title in plots.CURVE_AXIS_LABELS.items()
    }


def _render_embeddings(report: Report) -> dict[str, str]:
    return {
        title: _encode_plot(plots.plot_embeddings({title: model}))
        for title, model in study.select_embedded_models(report).items()
    }


def _encode_plot(figure: Figure) -> str:
    return encode_data_uri(plots.encode_figure(figure, "svg"), "image/svg+xml")
