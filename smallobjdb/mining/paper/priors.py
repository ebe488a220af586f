"""The paper's prior, the same without its geometry, and feature dispersion."""

import numpy as np
from numpy.typing import NDArray

from smallobjdb.features.keypoint_format import SIGNATURE_BITS
from smallobjdb.index.rmmh import tables as rmmh_tables
from smallobjdb.index.rmmh.writer import update_tables
from smallobjdb.jit import kernel
from smallobjdb.mining.paper.collisions import Hashing, find_visual_matches
from smallobjdb.mining.paper.geometry import Geometry, accumulate_votes, compute_match_attributes
from smallobjdb.mining.priors import Prior, PriorInput
from smallobjdb.shards.shard_set import ShardSet

DISPERSION_RADIUS = 24.0  # Working pixels: about the radius of a probe's window.


class Paper(Prior):
    name = "paper"
    gain = 20.0  # about its precision over a uniform prior's, on pasted logos

    def __init__(self, hashing: Hashing | None = None, geometry: Geometry | None = None) -> None:
        self.hashing, self.geometry = hashing or Hashing(), geometry or Geometry()
        if (self.hashing, self.geometry) != (Hashing(), Geometry()):
            self.name = Prior.name  # a run with other settings must not mark pictures as mined under `paper`

    def prepare_index(self, shards: ShardSet) -> None:
        with shards.read() as view:
            if all(view.map_shards(rmmh_tables.has_current_tables, self.hashing.tables)):
                return
        with shards.write_lock("mine"):
            for shard in range(len(shards)):
                shards.run(shard, update_tables, self.hashing.tables)

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        matches = find_visual_matches(prior_input, self.hashing)
        return accumulate_votes(
            matches, compute_match_attributes(prior_input, matches), self.geometry.functions, len(prior_input)
        )


class Collisions(Paper):
    """Visual hashing and the vote alone."""

    def __init__(self) -> None:
        super().__init__(geometry=Geometry(attributes=()))
        self.name = "collisions"


@kernel
def compute_dispersions(positions: NDArray[np.float32], bits: NDArray[np.uint8], radius: float) -> NDArray[np.float64]:
    """Return the mean variance of `bits` (n, 256) within `radius` of each of `positions` (n, 2), sorted by x."""
    variances, one_counts, first = np.empty(len(positions)), np.empty(SIGNATURE_BITS, np.int32), 0
    for i in range(len(positions)):
        while positions[i, 0] - positions[first, 0] > radius:
            first += 1
        one_counts[:] = 0
        count = 0
        for j in range(first, len(positions)):
            dx, dy = positions[j, 0] - positions[i, 0], positions[j, 1] - positions[i, 1]
            if dx > radius:
                break
            if dx * dx + dy * dy <= radius * radius:
                count += 1
                for bit in range(SIGNATURE_BITS):
                    one_counts[bit] += bits[j, bit]
        variance_sum = 0
        for bit in range(SIGNATURE_BITS):
            variance_sum += one_counts[bit] * (count - one_counts[bit])
        variances[i] = variance_sum / (count * count * SIGNATURE_BITS)
    return variances


class Dispersion(Prior):
    """Favours regions with dissimilar features, which excludes repetitive texture.

    The score is the rank of a feature's dispersion within its picture. Equation 20 gives more mass to rare scores, so
    raw dispersions would favour the rare low values. Ranks are uniform, which avoids that.
    """

    name = "dispersion"

    def compute_scores(self, prior_input: PriorInput) -> NDArray[np.floating]:
        order = np.argsort(prior_input.places[:, 0], kind="stable")
        bits = np.unpackbits(prior_input.features.signatures[order].view(np.uint8), axis=1)
        variances = np.empty(len(prior_input))
        variances[order] = compute_dispersions(prior_input.places[order], bits, DISPERSION_RADIUS / prior_input.zoom)
        return np.searchsorted(np.sort(variances), variances, side="right") / len(variances)
