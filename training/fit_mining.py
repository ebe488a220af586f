"""Fit mining's scorers, and write them to smallobjdb/mining/scorers.npz.

    python -m training.fit_mining DATA WORK [--labels FILE] [--rounds N] [--scorer NAME]... [--leave-out GROUP]...
                               [--tune]

DATA holds the sets `boards`, `channels`, `tv-frames`, `wild`, `logos` and `footage`, any of which may be missing. Some
generated sets are always added. Each round mines every set with the present scorers and keeps all that was measured in
WORK. The scorers are then fitted on every round there, so `--rounds 0` only fits.

With `--tune` it starts from the present weights, which must have the same inputs.

FILE adds labels for what the sets' truth leaves out. Each line has a `set`, a file name as `path`, a `box`, a `kind` of
`thing`, `text` or `scenery`, and for a thing perhaps a `label`. With `--leave-out`, which takes a set or a match of
`boards`, it fits without that group, prints how the scorers do on it, and writes nothing.
"""

import argparse
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor

import smallobjdb
from benchmarks.measurement import print_metrics
from datasets.banners import write_banners
from datasets.insets import write_insets
from datasets.posts import write_posts
from datasets.screens import write_screens
from datasets.tv_week import write_week
from datasets.walls import write_walls
from smallobjdb.mining import box_regression, membership
from smallobjdb.mining.scorers import MAX_DEVIATIONS, WEIGHTS, Scorer, load_scorer, standardise_evidence
from smallobjdb.shards.view import View
from training import mining_examples
from training.mining_examples import MiningExample, TrainingTruth

GENERATED: dict[str, Callable[[Path], object]] = {
    "screens": write_screens,
    "week": partial(write_week, days=3, seconds=12, seed=1),
    "walls": write_walls,
    "posts": write_posts,
    "banners": write_banners,
    "insets": write_insets,
}
SETS = *GENERATED, "boards", "channels", "tv-frames", "wild", "logos", "footage"
COMPLETE = *GENERATED, "logos"  # the sets whose truth lists every thing
TUNING_RATE = 3e-4
SETTINGS: dict[str, dict[str, Any]] = {
    "extent": {"units": 48, "alpha": 0.02, "epochs": 9, "models": 1},
    "kind": {"units": 16, "alpha": 1.0, "epochs": 40, "models": 4},
    "membership": {"units": 6, "alpha": 0.5, "epochs": 18, "models": 2},
    "merging": {"units": 8, "alpha": 0.08, "epochs": 240, "models": 3},
}


def fit_scorer(evidence: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **settings: Any) -> Scorer:
    """The mean of several perceptrons, which is itself one with a wider hidden layer. Float targets are regressed."""
    mean, deviation = np.nanmean(evidence, axis=0), np.nanstd(evidence, axis=0) + 1e-3
    standard = standardise_evidence(evidence, mean, deviation)
    fitted, epochs = [], settings["epochs"]
    for seed in range(settings["models"]):
        model = (MLPClassifier if targets.dtype == bool else MLPRegressor)(
            hidden_layer_sizes=(settings["units"],),
            alpha=settings["alpha"],
            batch_size=min(256, len(standard)),
            n_iter_no_change=epochs,
            warm_start=True,
            random_state=seed,
        )
        for rate, steps in (3e-3, epochs), (4e-4, epochs // 3):
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(learning_rate_init=rate, max_iter=steps)
                model.fit(standard, targets, sample_weight=weights / weights.mean())
        fitted.append(model)
    parts = (
        mean,
        deviation,
        np.hstack([perceptron.coefs_[0] for perceptron in fitted]),
        np.concatenate([perceptron.intercepts_[0] for perceptron in fitted]),
        np.vstack([perceptron.coefs_[1] for perceptron in fitted]) / len(fitted),
        np.mean([perceptron.intercepts_[1] for perceptron in fitted], axis=0),
    )
    return Scorer(*(np.asarray(part, np.float32) for part in parts))


def average_with_search(fitted: Scorer) -> Scorer:
    """The mean of a membership scorer's log-odds and search's own, which one more hidden unit passes on.

    Nearly all the candidates that the miner meets are right, so by itself the scorer is too ready to overrule search.
    """
    column, lift = membership.LOG_ODDS, np.float32(MAX_DEVIATIONS)
    mean, deviation = fitted.mean[column], fitted.deviation[column]
    return replace(
        fitted,
        hidden=np.column_stack([fitted.hidden, np.arange(len(fitted.mean)) == column]),
        hidden_bias=np.append(fitted.hidden_bias, lift),
        output=np.vstack([fitted.output / 2, deviation / 2], dtype=np.float32),
        output_bias=(fitted.output_bias + mean - lift * deviation) / 2,
    )


def fine_tune_scorer(
    start: Scorer, evidence: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **settings: Any
) -> Scorer:
    """A scorer moved a little towards new examples. It keeps most of what it has learnt from rounds that are gone."""
    standard = standardise_evidence(evidence, start.mean, start.deviation)
    model = (MLPClassifier if targets.dtype == bool else MLPRegressor)(
        hidden_layer_sizes=start.hidden_bias.shape,
        alpha=settings["alpha"] / 10,
        learning_rate_init=TUNING_RATE,
        random_state=0,
    )
    model.partial_fit(standard, targets, **({"classes": np.arange(2)} if targets.dtype == bool else {}))
    parts = model.coefs_[0], model.intercepts_[0], model.coefs_[1], model.intercepts_[1]
    for part, values in zip(parts, astuple(start)[2:], strict=True):
        part[:] = values
    for _ in range(settings["epochs"] // 3):
        model.partial_fit(standard, targets, sample_weight=weights / weights.mean())
    return Scorer(start.mean, start.deviation, *parts)


def mirror_evidence(evidence: NDArray[Any]) -> NDArray[Any]:
    """Descriptions of boxes, with half of them mirrored from left to right, and a quarter from top to bottom."""
    sides = evidence[:, : 4 * box_regression.SIDE_COLUMNS].reshape(len(evidence), 4, -1).copy()
    for axis, selected in enumerate(np.random.default_rng(0).random((2, len(evidence))) < [[0.5], [0.25]]):
        sides[selected, axis], sides[selected, axis + 2] = sides[selected, axis + 2], sides[selected, axis]
    return np.hstack([sides.reshape(len(evidence), -1), evidence[:, 4 * box_regression.SIDE_COLUMNS :]])


def augment_with_usual_position(examples: list[MiningExample]) -> list[MiningExample]:
    """Copies of the plainly wrong candidates, as if the tracker had met them in an overlay's place.

    The sets hold few such, since their channels' logos are always there. Without them a blank frame would pass.
    """
    random, names, copies = np.random.default_rng(0), list(membership.EVIDENCE), []
    for example in examples:
        if not example.targets[0] and example.evidence[0, membership.CORRELATION] < 0.3:
            evidence = example.evidence.copy()
            changed = {"in_place": 1, "tracked": 1, "votes": 0, "log_odds": random.uniform(-2, 4)}
            evidence[0, [names.index(name) for name in changed]] = list(changed.values())
            copies.append(example._replace(evidence=evidence))
    return copies[::2]


def fit_and_report(name: str, examples: list[MiningExample], left_out: list[str], *, tune: bool = False) -> Scorer:
    """Each group weighs as the root of its number of examples, so that no one set decides."""
    distinct = {(example.group, np.asarray(example.evidence).tobytes()): example for example in examples}.values()
    groups = np.concatenate([[example.group] * len(example.targets) for example in distinct])
    evidence, targets = (
        np.concatenate([getattr(example, part) for example in distinct]) for part in ("evidence", "targets")
    )
    _, which, counts = np.unique(groups, return_inverse=True, return_counts=True)
    used, inputs = ~np.isin(groups, left_out), mirror_evidence(evidence) if name == "extent" else evidence
    weights = counts[which] ** -0.5
    if name in ("membership", "merging"):  # A wrong instance or merge leads to more, and a missed one does not.
        weights *= np.where(targets, 1, 1.5)
    fitted = (partial(fine_tune_scorer, load_scorer(name)) if tune else fit_scorer)(
        inputs[used], targets[used], weights[used], **SETTINGS[name]
    )
    fitted = average_with_search(fitted) if name == "membership" and not tune else fitted
    for group in left_out or np.unique(groups).tolist():
        if name == "extent":
            stacks = [example for example in distinct if example.group == group and example.targets.max() > 0.3]
            selected = [example.targets[fitted(example.evidence)[:, 0].argmax()] for example in stacks]
            print_metrics(
                scorer=name, group=group, stacks=len(stacks), median_iou=round(float(np.median(selected or [0])), 2)
            )
        else:
            true = targets.reshape(len(targets), -1)[groups == group, 0]
            least = membership.MIN_MEMBER_PROBABILITY if name == "membership" else 0.5
            passed = fitted.compute_probabilities(evidence[groups == group])[:, 0] >= least
            correct, incorrect = (f"{passed[part].sum()} of {part.sum()}" for part in (true, ~true))
            print_metrics(scorer=name, group=group, right_passed=correct, wrong_passed=incorrect)
    return fitted


def save_scorer(name: str, fitted: Scorer) -> None:
    with np.load(WEIGHTS) as stored:
        arrays = dict(stored) | {f"{name}.{field.name}": getattr(fitted, field.name) for field in fields(Scorer)}
    np.savez_compressed(WEIGHTS, **arrays)
    load_scorer.cache_clear()


@contextmanager
def open_labelled_set(directory: Path, work: Path, labels: Path | None) -> Iterator[tuple[View, TrainingTruth]]:
    store, manifest = work / f"{directory.name}.store", directory / "manifest.csv"
    if not store.exists():
        with smallobjdb.open(store, writable=True) as archive:
            archive.ingest(manifest=manifest) if manifest.exists() else archive.ingest([directory])
    with smallobjdb.open(store) as archive, archive._shards.read() as view:
        yield view, TrainingTruth(view, directory, complete=directory.name in COMPLETE, labels=labels)


def load_examples(name: str, directory: Path, work: Path, labels: Path | None) -> list[MiningExample]:
    """Load the examples of all rounds. They are cached in `work`; delete them after changing the labels."""
    examples = []
    for run in sorted(work.glob(f"{directory.name}.*.measured")):
        if not (cache_path := run.with_suffix(f".{name}")).exists():
            with open_labelled_set(directory, work, labels) as (view, truth):
                generated = mining_examples.EXAMPLES[name](view, truth, pickle.loads(run.read_bytes()))
                cache_path.write_bytes(pickle.dumps(list(generated)))
    for cache_path in sorted(work.glob(f"{directory.name}.*.{name}")):
        examples += pickle.loads(cache_path.read_bytes())
    return examples


def main(
    data: Path, work: Path, labels: Path | None, rounds: int, scorer: list[str], leave_out: list[str], tune: bool
) -> None:
    for name, write in GENERATED.items():
        if not (work / name).exists():
            write(work / name)
    directories = [directory for name in SETS if (directory := (work if name in GENERATED else data) / name).exists()]
    for _ in range(max(rounds, 1)):
        for directory in directories if rounds else ():
            with open_labelled_set(directory, work, labels) as (view, _):
                number = len(list(work.glob(f"{directory.name}.*.measured")))
                (work / f"{directory.name}.{number}.measured").write_bytes(
                    pickle.dumps(mining_examples.trace_mining(view))
                )
        for name in scorer or SETTINGS:
            examples = [
                example for directory in directories for example in load_examples(name, directory, work, labels)
            ]
            examples += augment_with_usual_position(examples) if name == "membership" else []
            for group in leave_out:
                fit_and_report(name, examples, [group])
            if not leave_out:
                save_scorer(name, fit_and_report(name, examples, [], tune=tune))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scorer", action="append", default=[], choices=SETTINGS)
    parser.add_argument("--leave-out", action="append", default=[], metavar="GROUP")
    parser.add_argument("--tune", action="store_true", help="start from the present weights")
    main(**vars(parser.parse_args()))
