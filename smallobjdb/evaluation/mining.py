"""The mining paper's metrics: figures 4 to 9 and table 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from smallobjdb.api import Archive
from smallobjdb.errors import UsageError
from smallobjdb.evaluation.mining_priors import SWEEPS, PrecisionRecallCurve, compute_curves, sample_pictures
from smallobjdb.evaluation.mining_runs import MiningCheckpoint, iter_checkpoints
from smallobjdb.evaluation.mining_truth import MiningTruth, OraclePrior, read_truth
from smallobjdb.mining.miner import MiningOptions
from smallobjdb.mining.paper.collisions import Hashing
from smallobjdb.mining.paper.priors import Paper
from smallobjdb.mining.priors import PRIORS, resolve_prior
from smallobjdb.records import Record

PERFECT, UNIFORM = "perfect", "uniform"
PRIOR_RECALLS = (0.3, 0.5, 0.7)
RECALLS = {"instance recall": (0.2, 0.3, 0.4, 0.5), "object recall": (0.3, 0.5, 0.7, 0.9)}
"""The rows of table 1."""


@dataclass(frozen=True)
class MiningMeasures(Record):
    figure: str
    """priors; a sweep: attributes, k', gamma, L' or L; instance recall; or object recall."""
    series: str
    """A prior, or a value in the sweep."""
    recall: float
    reached: bool
    precision: float | None = None
    """The prior's, at this prior recall."""
    probes: int | None = None
    """Seeds sampled by the end of the round that reached this recall, or by the end of the run if none did."""
    seconds: float | None = None
    speed_up: float | None = None
    """The uniform prior's seconds over these. It is a lower bound if that prior did not reach this recall."""


@dataclass(frozen=True)
class MiningEvaluation:
    truth: MiningTruth
    picture_count: int
    sample_size: int
    seed: int
    partial: bool
    tradeoffs: dict[str, dict[str, PrecisionRecallCurve]]
    """By figure and series."""
    runs: dict[str, list[MiningCheckpoint]]

    def build_rows(self) -> list[MiningMeasures]:
        return [*self._iter_prior_rows(), *self._iter_run_rows()]

    def _iter_prior_rows(self) -> Iterator[MiningMeasures]:
        for figure, curves in self.tradeoffs.items():
            for series, curve in curves.items():
                for recall in PRIOR_RECALLS:
                    precision = curve.get_precision_at(recall)
                    yield MiningMeasures(
                        figure, series, recall, precision is not None, precision and round(precision, 4)
                    )

    def _iter_run_rows(self) -> Iterator[MiningMeasures]:
        for figure, recalls in RECALLS.items():
            for series in self.runs:
                yield from (self.measure_cost(figure, series, recall) for recall in recalls)

    def measure_cost(self, figure: str, series: str, recall: float) -> MiningMeasures:
        def find_first_step(run: list[MiningCheckpoint]) -> MiningCheckpoint:
            return next((step for step in run if get_recall(step, figure) >= recall), run[-1])

        step = find_first_step(self.runs[series])
        reached = get_recall(step, figure) >= recall
        has_baseline = reached and UNIFORM in self.runs
        speed_up = round(find_first_step(self.runs[UNIFORM]).seconds / step.seconds, 2) if has_baseline else None
        return MiningMeasures(figure, series, recall, reached, None, step.probes, round(step.seconds, 2), speed_up)


def get_recall(step: MiningCheckpoint, figure: str) -> float:
    return step.instance_recall if figure == "instance recall" else step.object_recall


def measure_mining(
    archive: Archive, directory: Path, prior_names: Sequence[str] | None, probes: int, sample: int, seed: int
) -> MiningEvaluation:
    MiningOptions(probes=probes, seed=seed)  # Validates `probes` and `seed`.
    if sample < 1:
        raise UsageError(f"`sample` must be at least 1, got {sample}.")
    priors = {name: resolve_prior(name) for name in prior_names or PRIORS if name != PERFECT}
    if not prior_names:
        priors["paper, L = 4"] = Paper(Hashing(tables=4))  # The fastest setting at most recalls in table 1.
    with archive._shards.read() as view:
        view.require_features("evaluate")
        truth = read_truth(view, directory)
        priors = {PERFECT: OraclePrior(truth), **priors}
        figures, pictures = {"priors": priors, **SWEEPS}, sample_pictures(view, truth, sample)
        all_priors = (prior for series in figures.values() for prior in series.values())
        curves = compute_curves(view, truth, all_priors, pictures, archive.context.progress)
        list(
            iter_checkpoints(view, truth, priors[PERFECT], 1, seed)
        )  # Warm-up, so that no timed run includes JIT compilation.
        runs: dict[str, list[MiningCheckpoint]] = {name: [] for name in priors}
        for name, prior in priors.items():
            for step in iter_checkpoints(view, truth, prior, probes, seed):
                runs[name].append(step)
                archive.context.progress(f"mining with {name}", step.probes, probes)
        by_figure = {
            figure: {name: curves[prior] for name, prior in series.items()} for figure, series in figures.items()
        }
        return MiningEvaluation(truth, len(view.pictures), len(pictures), seed, bool(view.missing), by_figure, runs)
