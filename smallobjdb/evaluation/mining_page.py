"""The mining paper's figures as one self-contained HTML page."""

import jinja2

from smallobjdb.evaluation.charts import Chart, ChartAxis
from smallobjdb.evaluation.mining import RECALLS, UNIFORM, MiningEvaluation, get_recall

_CAPTIONS = {
    "priors": ("The priors", "A prior with one score for all that it weighs is a single point."),
    "attributes": ("Geometric attributes", "Figure 4 of the paper: what two matches must share to vote together."),
    "k'": ("Projections in a geometric code", "Figure 5, at gamma = 4."),
    "gamma": ("Bits for each projection", "Figure 5, at k' = 6."),
    "L'": ("Geometric histograms", "Figure 6. The grid has as many bits as one histogram."),
    "L": ("Visual hash tables", "Figure 7."),
    "instance recall": ("Instance recall", "Figure 8 of the paper: the true instances in each label's best object."),
    "object recall": ("Object recall", "Figure 9: the labels that have an object."),
}


def render_mining_page(evaluation: MiningEvaluation, store_name: str, dataset_name: str) -> str:
    probe_axis = ChartAxis("probes", max(10, *(run[-1].probes for run in evaluation.runs.values())), logarithmic=True)
    run_charts = []
    for figure in RECALLS:
        series = {
            name: [(step.probes, get_recall(step, figure)) for step in run[1:]] for name, run in evaluation.runs.items()
        }
        run_charts.append(Chart(*_CAPTIONS[figure], probe_axis, ChartAxis(figure), series))
    prior_charts = []
    for figure, curves in evaluation.tradeoffs.items():
        series = {
            name: list(zip(curve.recall.tolist(), curve.precision.tolist(), strict=True))
            for name, curve in curves.items()
        }
        prior_charts.append(Chart(*_CAPTIONS[figure], ChartAxis("prior recall"), ChartAxis("prior precision"), series))
    costs = [
        {name: evaluation.measure_cost(figure, name, recall) for name in evaluation.runs}
        for figure, recalls in RECALLS.items()
        for recall in recalls
    ]
    loader = jinja2.ChoiceLoader(
        [jinja2.PackageLoader(f"smallobjdb.{package}") for package in ("evaluation", "exports")]
    )
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return templates.get_template("mining.html").render(
        evaluation=evaluation,
        partial=evaluation.partial,
        store=store_name,
        dataset_name=dataset_name,
        run_charts=run_charts,
        prior_charts=prior_charts,
        costs=costs,
        uniform=UNIFORM,
    )
