"""Fit the network of matching/confidence.py: python -m training.fit_confidence DATA WORK

DATA holds the labelled sets. Stores, generated sets and each candidate's evidence are kept in WORK; delete `evidence`
there to measure it again. Which candidates a search meets depends on the present weights, so after a large change, run
this twice. It writes `confidence.json`, and prints for each set how a network that was fitted without it does on it.
"""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

import smallobjdb
from benchmarks.labelled_sets import LabelledRegionQuery, LabelledSet, read_set, sample_negative_queries
from benchmarks.measurement import print_metrics
from datasets import lookalikes
from smallobjdb import boxes
from smallobjdb.matching import confidence
from smallobjdb.matching.evidence import Candidates, join
from smallobjdb.matching.tracking import Effort, track
from smallobjdb.media.pictures import read_picture
from smallobjdb.probability import to_probability
from smallobjdb.search.regions.engine import SearchOptions, run_search
from smallobjdb.search.regions.hit_boxes import boxes_of
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.search.regions.state import USUAL_CHANCE_VOTES
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.shards.view import View
from smallobjdb.threads import parallel_map

Floats = NDArray[np.float64]

HIDDEN = 12
DECAY = 8e-5  # on the squared weights, against the mean loss. With less, it does worse on brands that it has not seen.
BANDS = (0.1, 0.5, 0.9, 0.99, 1.0)
EASY_FRACTION = 0.15  # of the plainly wrong candidates that are kept, each standing for the rest
MIN_COPY_RESEMBLANCE = 0.88
DECOYS = 20  # hits of a search in `boards` that are tracked again in frames of matches without their brand


class SearchRun(NamedTuple):
    """Every nth query of a set, asked of its own store, or of another that does not hold the things."""

    asked: str
    queries: slice
    expand: bool = True
    store: str | None = None
    weight: float = 1.0


RUNS = (
    SearchRun("logos", slice(0, None, 2)),
    SearchRun("logos", slice(2, None, 4), expand=False),
    SearchRun("logos", slice(0, None, 12), store="tv-frames"),
    SearchRun("wild", slice(0, None, 2)),
    SearchRun("wild", slice(2, None, 4), expand=False),
    SearchRun("boards", slice(2, None, 3), weight=2.5),
    SearchRun("tv-frames", slice(0, None, 2), weight=1.5),
    SearchRun("channels", slice(0, None, 2), weight=0.7),
    SearchRun("lookalikes", slice(0, None, 3), weight=0.8),
    SearchRun("lookalikes", slice(None), expand=False, weight=1.5),
    SearchRun("notices", slice(None), weight=0.8),
    SearchRun("boards", slice(None), store="wild"),
)
IN_SEVERAL_SETS = "Nbc", "Pepsi", "FordFusion"
GENERATED = {"lookalikes": lookalikes.write_lookalikes, "notices": lookalikes.write_notices}


class ConfidenceExamples(NamedTuple):
    found: Candidates
    right: NDArray[np.bool_]
    weights: Floats


def collect_examples(run: SearchRun, data: Path, work: Path) -> ConfidenceExamples:
    """The candidates of a run's searches, where the labels say whether they are right."""
    asked, stored = (
        read_set((work if name in GENERATED else data) / name) for name in (run.asked, run.store or run.asked)
    )
    queries = asked.queries[run.queries]
    if run.store:
        queries = [query for query in queries if query.label not in IN_SEVERAL_SETS] + sample_negative_queries(
            asked, 40
        )
    with smallobjdb.open(stored.prepare_store(work)) as archive:
        names = {row.picture: Path(row.path).name for row in archive.sources()}
    with ShardSet(stored.prepare_store(work)).read() as view:
        parts = list(parallel_map(lambda query: _label_candidates(view, stored, names, query, run.expand), queries))
    candidates, right, weights = map(np.concatenate, zip(*parts, strict=True))
    return ConfidenceExamples(candidates, right, weights * run.weight)


def _label_candidates(
    view: View, labels: LabelledSet, names: dict[int, str], query: LabelledRegionQuery, expand: bool
) -> ConfidenceExamples:
    region = region_of_still(read_picture(query.image, view.settings.photo_pixels), query.box, view.model)
    # A search for doubtful rows learns from doubtful hits too, which shows the network what wrong exemplars lead to.
    options, random = SearchOptions(expand=expand, limit=None, min_confidence=0), np.random.default_rng(0)
    state = run_search(view, region, options)
    candidates = state.found
    if (
        labels.directory.name == "boards"
    ):  # its labels call no place in the right match wrong, and the tracker stays there
        decoys = random.permutation(candidates[state.sure])[:DECOYS]
        elsewhere = [picture for picture, name in names.items() if not labels.may_show(query.label, name)]
        decoys["picture"], decoys["is_tracked"] = random.choice(elsewhere, len(decoys)), False
        candidates = join(candidates, track(view, state.template, decoys, options.scope, Effort()))
    locations = zip(candidates["picture"].tolist(), boxes_of(state.template, candidates).tolist(), strict=True)
    verdicts = np.array([labels.judge_hit(query.label, names[picture], box) for picture, box in locations], float)
    if labels.directory.name == "channels":  # It takes several hits to tell a sister channel's logo: see `lookalikes`.
        verdicts[
            (verdicts == 0)
            & (boxes.compute_ious(state.template.grid.compute_boxes(candidates["warp"]), np.array(query.box)) > 0.5)
        ] = np.nan
    if labels.directory.name == "wild":  # Its truth leaves out a logo in a photo that was chosen for another brand.
        verdicts[(verdicts == 0) & (candidates["chained_resemblance"] > MIN_COPY_RESEMBLANCE)] = np.nan
    easy = (
        (verdicts == 0) & (candidates["similarity"] < 0.35) & (candidates["votes"] < 2 * candidates["chance_votes"] + 1)
    )
    selected = (
        np.isfinite(verdicts)
        & (candidates["negative_margin"] < 0)
        & (~easy | (random.random(len(easy)) < EASY_FRACTION))
    )
    # A query's candidates are not independent, so one that has very many does not count for as much more.
    contested = np.count_nonzero(selected & ((verdicts == 1) | (candidates["similarity"] > 0.5)))
    weights = np.where(easy, 1 / EASY_FRACTION, 1) / np.sqrt(max(contested / 30, 1))
    return ConfidenceExamples(candidates[selected], verdicts[selected] == 1, weights[selected])


def augment_examples(run: SearchRun, examples: ConfidenceExamples) -> list[ConfidenceExamples]:
    """The examples, and copies for two cases that the runs meet too seldom.

    Look-alikes may be on television, and in a small store, where they get the same votes and chance gets fewer. And a
    plainly wrong place may have no votes.
    """
    candidates, right, weights = examples
    incorrect = ~right & (candidates["similarity"] < 0.35)
    unvoted, small = candidates[incorrect], candidates.copy()
    unvoted["votes"] = unvoted["inliers"] = unvoted["crowding"] = 0
    small["chance_votes"] = np.minimum(small["chance_votes"], USUAL_CHANCE_VOTES)
    small["is_broadcast"] = True
    copies = [ConfidenceExamples(small, right, weights)] if run.asked == "lookalikes" else []
    return [examples, ConfidenceExamples(unvoted, right[incorrect], weights[incorrect]), *copies]


def fit_network(sets: list[ConfidenceExamples], hidden: int = HIDDEN, decay: float = DECAY) -> dict[str, Floats]:
    """Minimise the log loss. Weights are kept from going below zero, which makes the network monotonic."""
    candidates, right, weights = map(np.concatenate, zip(*sets, strict=True))
    columns, weights = confidence.inputs(candidates), weights / weights.sum()
    values = np.array(list(columns.values()), np.float64).T
    mean, spread = values.mean(axis=0), values.std(axis=0) + 0.02
    values, count = ((values - mean) / spread).astype(np.float32), len(columns)
    # Each input has a weight for each hidden unit, and a last one that goes straight to the output.
    ends = np.cumsum([count * (hidden + 1), hidden + 1])

    def loss(flat: Floats) -> tuple[float, Floats]:
        first, biases, output = np.split(flat.astype(np.float32), ends)
        sums = values @ first.reshape(count, -1) + biases
        units = np.tanh(sums[:, :-1])
        odds = sums[:, -1] + units @ output
        error = (weights * (expit(odds) - right)).astype(np.float32)
        back = np.column_stack([error[:, None] * output * (1 - units**2), error])
        slope = np.concatenate([(values.T @ back).ravel(), back.sum(axis=0), error @ units])
        decayed = flat * (np.arange(len(flat)) < ends[0]) + 0.1 * flat
        cost = weights @ np.logaddexp(0, np.where(right, -odds, odds)) + decay * decayed @ flat
        return float(cost), slope + 2 * decay * decayed

    random, unsigned = np.random.default_rng(0), np.isin(list(columns), confidence.UNSIGNED)
    lowest = [*np.repeat(np.where(unsigned, -np.inf, 0), hidden + 1), *[-np.inf] * (hidden + 1), *[0] * hidden]
    start = np.concatenate([random.exponential(0.08, ends[0]), random.normal(0, 1, hidden + 1), np.full(hidden, 0.5)])
    bounds = [(low, None) for low in lowest]
    options = {"maxiter": 1500, "maxcor": 30, "ftol": 1e-12, "gtol": 1e-7}  # the defaults stop well short of the least
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    first, biases, output = np.split(best, ends)
    first = first.reshape(count, -1) / spread[:, None]
    biases = biases - mean @ first
    return {
        "inputs": np.array(list(columns)),
        "linear": first[:, -1],
        "bias": biases[-1],
        "hidden": first[:, :-1],
        "hidden_bias": biases[:-1],
        "output": output,
    }


def save_weights(fitted: dict[str, Floats]) -> None:
    rounded = {name: (values if name == "inputs" else np.round(values, 3)).tolist() for name, values in fitted.items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(values)}" for name, values in rounded.items())
    Path(confidence.__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")


def measure_calibration(sets: list[ConfidenceExamples], fitted: dict[str, Floats]) -> dict[str, object]:
    """For each band of confidence, how many candidates it has, their mean confidence, and the share that is right."""
    candidates, right, _ = map(np.concatenate, zip(*sets, strict=True))
    probabilities = to_probability(confidence.log_odds(candidates, fitted))
    bands = {f"{low} to {high}": (low < probabilities) & (probabilities <= high) for low, high in pairwise(BANDS)}
    return {
        name: [int(in_band.sum()), round(probabilities[in_band].mean(), 3), round(right[in_band].mean(), 3)]
        for name, in_band in bands.items()
        if in_band.any()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    for name, build in GENERATED.items():
        if not (args.work / name).exists():
            build(args.work / name)
    (args.work / "evidence").mkdir(exist_ok=True)
    measured = []
    for number, run in enumerate(RUNS):
        if not (path := args.work / "evidence" / f"{number}.npz").exists():
            np.savez(path, *collect_examples(run, args.data, args.work))
        measured.append((run, ConfidenceExamples(*np.load(path).values())))
    fitted = fit_network([augmented for run, examples in measured for augmented in augment_examples(run, examples)])
    save_weights(fitted)
    for name in dict.fromkeys(run.asked for run, _ in measured):
        others = [
            augmented
            for run, set_examples in measured
            if run.asked != name
            for augmented in augment_examples(run, set_examples)
        ]
        set_examples = [examples for run, examples in measured if run.asked == name]
        print_metrics(
            set=name,
            left_out=measure_calibration(set_examples, fit_network(others)),
            shipped=measure_calibration(set_examples, fitted),
        )


if __name__ == "__main__":
    main()
