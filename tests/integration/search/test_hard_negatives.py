"""Near-duplicate objects, and queries that are not plain photos."""

from pathlib import Path

import numpy as np
import pytest

from datasets import lookalikes
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.search.regions import engine
from smallobjdb.search.regions.region import region_of_still
from smallobjdb.shards.shard_set import ShardSet


def render_with_artwork(seed, artwork, width=150, dim=1.0):
    picture = (render_landscape(seed, 320, 200) * dim).astype(np.uint8)
    return picture, paste(picture, artwork, (160, 70), width)


def query_names(archive, picture, box=None):
    return sorted(Path(hit.path).name for hit in archive.query(picture, box=box))


def test_channel_logo_does_not_match_sister_channels(archive):
    logos = [lookalikes.render_channel_logo(30, member) for member in range(2)]  # only their digits differ
    archive.ingest([(f"{n % 2}-{n:02}", render_with_artwork(n, logos[n % 2], dim=0.5)[0]) for n in range(16)])
    for member in range(2):
        assert query_names(archive, *render_with_artwork(50, logos[member], dim=0.5)) == [
            f"{member}-{n:02}" for n in range(member, 16, 2)
        ]


def test_frequent_background_bar_does_not_split_logo(archive):
    logo = lookalikes.render_channel_logo(30, 0)

    def render_with_bar(seed):
        picture = render_landscape(seed, 320, 200) // 2
        picture[: 70 * (seed % 2)] = 0
        return picture, paste(picture, logo, (160, 70), 150)

    archive.ingest([(f"{n:02}", render_with_bar(n)[0]) for n in range(16)])
    assert query_names(archive, *render_with_bar(50)) == [f"{n:02}" for n in range(16)]


@pytest.mark.parametrize("draw", [lookalikes.render_flag, lookalikes.render_post_header, lookalikes.render_word])
def test_family_member_matches_only_itself(archive, draw):
    archive.ingest([(str(member), render_with_artwork(member, draw(31, member))[0]) for member in range(3)])
    for member in range(3):
        assert query_names(archive, *render_with_artwork(9, draw(31, member), 170)) == [str(member)]


def test_logo_matches_in_other_colours(archive):
    mask = lookalikes.render_word(31, 0)[..., :3].min(axis=2, keepdims=True) > 200
    inks = {"red": ((200, 20, 20), 245), "blue": ((20, 40, 190), 245), "yellow": ((250, 220, 30), 20)}
    art = {
        name: np.dstack([np.where(mask, foreground, background), mask | 255]).astype(np.uint8)
        for name, (foreground, background) in inks.items()
    }
    archive.ingest([(name, render_with_artwork(n, artwork)[0]) for n, (name, artwork) in enumerate(art.items())])
    assert query_names(archive, *render_with_artwork(9, art["red"])) == sorted(inks)


def test_transparent_query_pixels_are_ignored(archive):
    logo = np.pad(lookalikes.render_channel_logo(32, 0), ((200, 100), (50, 300), (0, 0)))
    archive.ingest([(str(n), render_with_artwork(n, logo[200:-100, 50:-300], 130, dim=0.7)[0]) for n in range(4)])
    hidden = logo.copy()
    hidden[logo[..., 3] == 0, :3] = render_landscape(5, *logo.shape[1::-1])[logo[..., 3] == 0]
    assert query_names(archive, logo) == query_names(archive, hidden) == ["0", "1", "2", "3"]


def test_shared_side_panels_do_not_match(archive):
    def render_pillarboxed(seed):
        picture = render_landscape(70, 640, 360).copy()
        for number, centre in enumerate([(100, 90), (100, 270), (540, 90), (540, 270)]):
            paste(picture, render_emblem(number, 200), centre, 170)
        picture[:, 218:422] = render_landscape(seed, 204, 360)
        return picture

    archive.ingest([(str(seed), render_pillarboxed(seed)) for seed in range(4)])
    assert query_names(archive, render_pillarboxed(2)) == ["2"]


def test_negative_exemplar_rejects_only_lookalikes(archive):
    logos = [lookalikes.render_channel_logo(30, member) for member in range(2)]
    pictures = [render_with_artwork(n, logos[n % 2], dim=0.5) for n in range(4)]
    archive.ingest([(str(n), picture) for n, (picture, _) in enumerate(pictures)])
    picture, box = render_with_artwork(50, logos[0], dim=0.5)
    with ShardSet(archive.path).read() as view:
        region = region_of_still(convert_array_to_still(picture, 10**6), box, view.model).with_instances(
            view, [0], [box]
        )
        true, false = engine.verify(view, region.with_instances(view, [1], [box], negative=True), [2, 3], [box] * 2)
    assert true.evidence["negative_margin"] < -0.5 < 0.5 < false.evidence["negative_margin"]
    assert true.confidence > 0.9 > 0.25 > false.confidence
