"""The papers' metrics, computed for a store and a data set with ground truth."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from smallobjdb.api.context import PathLike, resolve_path
from smallobjdb.arguments import check_arguments
from smallobjdb.errors import UsageError
from smallobjdb.exports.files import ArchiveOrPath, open_archive, write_file

if TYPE_CHECKING:
    from smallobjdb.evaluation.mining import MiningMeasures
    from smallobjdb.evaluation.scenes import SceneMeasures

TRUTH_FILE = "truth.jsonl"
DEFAULT_PROBES = 1000  # Enough for the uniform prior to find objects among a few thousand photos.
DEFAULT_SAMPLE = 500  # Pictures. The sweeps look up each one in 127 hash tables.


def is_mining_dataset(directory: PathLike) -> bool:
    return Path(resolve_path(directory), TRUTH_FILE).exists()


@check_arguments
def evaluate(
    store: ArchiveOrPath,
    folder: PathLike,
    *,
    visit: float | None = None,
    output: PathLike | None = None,
    priors: Sequence[str] | None = None,
    probes: int = DEFAULT_PROBES,
    sample: int = DEFAULT_SAMPLE,
    seed: int = 0,
) -> list[SceneMeasures] | list[MiningMeasures]:
    """The papers' measures, on a set whose pictures have been ingested. It changes nothing in the store.

    A set with truth.jsonl measures mining. Each of `priors` (all, unless given) mines for `probes` seeds, prior
    precision is taken on a `sample` of pictures, and `output` is where to draw the figures as an HTML page.

    Any other set gives one row for each method of scene search. `visit` is the share of each MiniBOF list to read, in
    place of what `similar` would.
    """
    if visit is not None and not 0 < visit <= 1:
        raise UsageError(f"`visit` must be in (0, 1], got {visit}.")
    path = Path(resolve_path(folder))
    if not is_mining_dataset(path):
        from smallobjdb.evaluation.scenes import measure_scenes

        if (output, priors, probes, sample, seed) != (None, None, DEFAULT_PROBES, DEFAULT_SAMPLE, 0):
            raise UsageError(
                f"`output`, `priors`, `probes`, `sample` and `seed` are for mining, and {path} has no {TRUTH_FILE}."
            )
        with open_archive(store) as archive:
            return measure_scenes(archive, path, visit)
    from smallobjdb.evaluation.mining import measure_mining
    from smallobjdb.evaluation.mining_page import render_mining_page

    if visit is not None:
        raise UsageError(f"`visit` applies only to scene search, and {path} has a {TRUTH_FILE}, so it measures mining.")
    with open_archive(store) as archive:
        evaluation = measure_mining(
            archive, path, [priors] if isinstance(priors, str) else priors, probes, sample, seed
        )
        if output is not None:
            write_file(output, render_mining_page(evaluation, archive.path.name, path.name))
        return evaluation.build_rows()
