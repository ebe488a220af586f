"""Classification of a hypothesis as an object, text or scenery (which includes people), by a fitted scorer."""

import math

import numpy as np
from numpy.typing import NDArray

from smallobjdb import boxes
from smallobjdb.boxes import Box
from smallobjdb.catalog.instances import Instances
from smallobjdb.catalog.listing import OBJECT, OVERLAY, SCENERY, TEXT
from smallobjdb.matching.edge_fields import Floats
from smallobjdb.mining.hypotheses import compute_static_fraction, project_boxes, sample_instances, select_occurrences
from smallobjdb.mining.scorers import load_scorer
from smallobjdb.mining.stack import SHARED_LEVEL, SHARED_UPRIGHT, TOTAL_LEVEL, TOTAL_UPRIGHT, UNANIMOUS, AlignedStack
from smallobjdb.shards.view import View
from smallobjdb.storage.pictures import compute_durations

MIN_OBJECT_PROBABILITY = 0.5
MIN_OVERLAY_OCCURRENCES = 6  # at one position, for a graphic to be an overlay whatever its duration
MAX_NEWS_SECONDS = 3 * 86400  # a static graphic on several channels that lasts longer is not a news event

EVIDENCE = {
    "framing": "how well a box frames it",
    "agreement": "the share of its edges that its instances have in common",
    "unanimity": "how far even the least alike instance agrees",
    "edges": "how much of it is edges",
    "corners": "how much of what is shared is corners, not long lines",
    "uprights": "the share of its edges that are upright",
    "strokes_across": "how many strokes lie side by side in it",
    "strokes_down": "how many strokes lie one above another in it",
    "two_tones": "how nearly it is one ink on one background",
    "contrast": "its contrast",
    "sharpness": "its sharpness",
    "correlation": "how alike its instances are, pixel by pixel",
    "rim": "how much ink its outline cuts through",
    "runs_on": "how far marks like its own run on beside it",
    "runs_on_changing": "how far marks like its own run on beside it, and differ between instances",
    "runs_down_changing": "the same, above or below it",
    "changing_beside": "how much that changes lies beside it",
    "changing_above": "how much that changes lies above or below it",
    "same_beside": "how much that never changes lies beside it",
    "same_above": "how much that never changes lies above or below it",
    "panel": "how far shared long lines pass by it",
    "surroundings": "the share of its surroundings that its instances have in common",
    "fixed": "how often it is at one place on the screen",
    "level": "how often it is at one height and size on the screen",
    "zooms": "how much its size varies",
    "slants": "how much its shape varies",
    "low": "how low a fixed thing is on the screen",
    "aspect": "its width over its height",
    "side": "its size in pixels",
    "area": "its share of the picture",
    "broadcast": "whether it is on television",
    "channels": "whether it is on several channels",
    "fewness": "how few independent instances speak for it",
    "lasts": "over how long a time it keeps its place on the screen",
}
"""The scorer's inputs, in order, with their descriptions for `mine --explain`."""


def measure(view: View, stack: AlignedStack, box: Box, framing: float) -> dict[str, float]:
    """The evidence about a box in a stack. `framing` is the box's predicted IoU."""
    evidence = {
        "framing": framing,
        **_measure_interior(stack, box),
        **_measure_surroundings(stack, box),
        **_measure_screen_position(view, stack, box),
    }
    return {name: round(float(evidence[name]), 4) for name in EVIDENCE}


def classify(evidence: dict[str, float]) -> tuple[str, float]:
    """Return the kind, and the probability of a complete object."""
    object_probability, text_probability = (
        load_scorer("kind").compute_probabilities([evidence[name] for name in EVIDENCE])[0].tolist()
    )
    return (
        OBJECT
        if object_probability >= MIN_OBJECT_PROBABILITY
        else TEXT
        if text_probability > 1 - object_probability - text_probability
        else SCENERY,
        object_probability,
    )


def classify_overlay(view: View, rows: Instances) -> str:
    """Return OVERLAY if `rows` are static on each channel, and recur often or last long; else OBJECT."""
    pictures = view.pictures[rows["picture"]]
    channels, counts = np.unique(pictures["channel"], return_counts=True)
    fixed = [
        compute_static_fraction(sample_instances(rows[pictures["channel"] == channel], 64)) for channel in channels
    ]
    if np.average(fixed, weights=counts) < 0.5 or not (pictures["channel"] | pictures["recording"]).all():
        return OBJECT
    count, is_long_lived = len(select_occurrences(view, rows)), np.ptp(pictures["time"]) > MAX_NEWS_SECONDS
    if count >= MIN_OVERLAY_OCCURRENCES and (len(channels) == 1 or is_long_lived):
        return OVERLAY
    all_pictures = view.pictures[view.pictures.ids]
    seconds = [
        np.maximum(compute_durations(subset), 1).sum()
        for subset in (pictures, all_pictures[np.isin(all_pictures["channel"], channels)])
    ]
    return OVERLAY if seconds[0] >= (0.5 if len(channels) == 1 else 0.8) * seconds[1] else OBJECT


def _measure_interior(stack: AlignedStack, box: Box) -> dict[str, float]:
    rows, columns = stack.to_slices(box)
    upright, level, corners, total_upright, total_level, _, unanimous, tone, _ = stack.maps[:, rows, columns]
    shared, total = max(upright.mean() + level.mean(), 1e-3), total_upright.mean() + total_level.mean() + 1e-3
    light, edge_energy = tone > tone.mean(), (upright + level).clip(0)
    between = (tone[light].mean() - tone.mean()) ** 2 * light.sum() / max((~light).sum(), 1) if light.any() else 0
    greys = stack.greys[:, rows, columns].reshape(len(stack.greys), -1)
    greys, deviations = greys - greys.mean(axis=1, keepdims=True), greys.std(axis=1) + 1
    correlations = abs(greys @ greys.T) / greys.shape[1] / np.outer(deviations, deviations)
    steps = np.sqrt(np.square(stack.gradients[:, :, rows, columns]).sum(axis=0).mean(axis=(1, 2)))
    return {
        "agreement": shared / total,
        "unanimity": unanimous.mean() / total,
        "edges": math.sqrt(total),
        "corners": corners.mean() / shared,
        "uprights": np.clip(upright.mean() / shared, 0, 1),
        "strokes_across": math.log1p((light[:, 1:] != light[:, :-1]).sum() / len(light)),
        "strokes_down": math.log1p((light[1:] != light[:-1]).sum() / light.shape[1]),
        "two_tones": between / (tone.var() + 1e-6),
        "contrast": math.log(np.median(deviations)),
        "sharpness": math.log(np.median(steps / deviations) * max(stack.pixel / stack.cell, 1) + 0.1),
        "correlation": (correlations.sum() - correlations.trace()) / max(correlations.size - len(correlations), 1),
        "rim": math.sqrt(
            max(edge.mean() for edge in (edge_energy[0], edge_energy[-1], edge_energy[:, 0], edge_energy[:, -1]))
            / shared
        ),
    }


def _measure_surroundings(stack: AlignedStack, box: Box) -> dict[str, float]:
    """Measure the flanks of `box`. A glyph has neighbours of its size and tone that differ between instances."""
    inside, maps = stack.to_slices(box), stack.maps
    total, shared = maps[TOTAL_UPRIGHT] + maps[TOTAL_LEVEL], maps[SHARED_UPRIGHT] + maps[SHARED_LEVEL]
    unit, evidence = total[inside].mean() + 1e-3, dict[str, float]()
    for axis, (runs, side) in enumerate((("runs_down", "above"), ("runs_on", "beside"))):
        # Strokes across the reading direction belong to glyphs, and those along it to the rules of the panel.
        strokes, common = (maps[first + 1 - axis] for first in (TOTAL_UPRIGHT, SHARED_UPRIGHT))
        span, flank_width = inside[axis], min(axis_slice.stop - axis_slice.start for axis_slice in inside) + 2
        ends = [slice(max(span.start - flank_width, 0), span.start), slice(span.stop, span.stop + flank_width)]
        flanks = [(end, inside[1]) if axis == 0 else (inside[0], end) for end in ends]
        flanks = [flank for flank in flanks if total[flank].size] or [inside]
        changing = np.array([1 - common[flank].mean() / (strokes[flank].mean() + 1e-4) for flank in flanks]).clip(0, 1)
        amounts = np.sqrt([strokes[flank].mean() / unit for flank in flanks])
        similarities = np.array([_compute_flank_similarity(stack, inside, flank, axis) for flank in flanks])
        evidence |= {
            runs: similarities.max(axis=0).mean(),
            f"{runs}_changing": (similarities * changing[:, None]).max(axis=0).mean(),
            f"changing_{side}": (amounts * changing).max(),
            f"same_{side}": (amounts * (1 - changing)).max(),
        }
    outside = np.ones(stack.shape, bool)
    outside[stack.to_slices(boxes.pad_box(box, 2 * stack.cell))] = False
    beside = np.delete(maps[UNANIMOUS, max(inside[0].start - 4, 0) : inside[0].stop + 4], inside[1], axis=1)
    evidence["panel"] = math.sqrt(max(beside.mean(axis=1).max(), 0) / unit) if beside.size else 0
    return evidence | {
        "surroundings": shared[outside].sum() / (total[outside].sum() + 0.05 * unit * outside.sum() + 1e-3)
    }


def _compute_flank_similarity(
    stack: AlignedStack, inside: tuple[slice, slice], flank: tuple[slice, slice], axis: int
) -> Floats:
    """For each instance, from 0 to 1: whether a flank has as many strokes, in the same band, and the same tones."""
    band = inside[1 - axis]
    wider = slice(max(band.start - (band.stop - band.start) // 2, 0), band.stop + (band.stop - band.start) // 2)
    strokes, profiles, histograms = stack.gradients[1 - axis], [], []
    low, high = (extreme(stack.greys[:, *inside], axis=(1, 2), keepdims=True) for extreme in (np.min, np.max))
    for part in inside, flank:
        profiles.append(
            abs(strokes[:, part[0], wider] if axis == 0 else strokes[:, wider, part[1]]).mean(axis=1 + axis)
        )
        tones = ((stack.greys[:, *part] - low) * (5 / (high - low + 1)) + 1.5).clip(0, 7).astype(np.int64)
        counts = np.bincount((tones + 8 * np.arange(len(tones))[:, None, None]).ravel(), minlength=8 * len(tones))
        histograms.append(counts.reshape(-1, 8) / tones[0].size)
    a, b = (profile - profile.mean(axis=1, keepdims=True) for profile in profiles)
    same_band = (a * b).sum(axis=1) / (np.maximum((a * a).sum(axis=1), (b * b).sum(axis=1)) + 1e-3)
    return np.asarray(same_band.clip(0) ** 0.5 * np.sqrt(histograms[0] * histograms[1]).sum(axis=1) ** 3, np.float32)


def _measure_screen_position(view: View, stack: AlignedStack, box: Box) -> dict[str, float]:
    rows, pictures = project_boxes(view, stack.rows, box), view.pictures[stack.rows["picture"]]
    _, y, width, height = rows["box"].T + np.float32(0.1)
    level = (abs(y - y[:, None]) < 0.15 * height) & (abs(height - height[:, None]) < 0.08 * height)
    linear = rows["pose"][:, :, :2]
    zooms = np.sqrt(abs(np.linalg.det(linear))) + 1e-6
    broadcast, fixed = np.mean((pictures["channel"] | pictures["recording"]) != 0), compute_static_fraction(rows)
    same_row_fraction = (level.sum(axis=1).max() - 1) / max(len(rows) - 1, 1)
    return {
        "fixed": fixed,
        "level": same_row_fraction,
        "zooms": math.log(np.log(zooms).std() + 0.02),
        "slants": math.log(np.median(abs(linear / zooms[:, None, None] - np.eye(2)).sum(axis=(1, 2))) + 0.03),
        "low": same_row_fraction * np.median(y / pictures["height"]),
        "aspect": math.log(box[2] / box[3]),
        "side": math.log(min(np.median(np.sqrt(width * height) * pictures["zoom"]), 128)),
        "area": math.log(np.median(width * height / pictures["width"] / pictures["height"]) + 0.002),
        "broadcast": broadcast,
        "channels": len(set(pictures["channel"].tolist())) > 1,
        "fewness": 1 / len(rows),
        "lasts": fixed * _compute_log_minutes(pictures),
    }


def _compute_log_minutes(pictures: NDArray[np.void]) -> float:
    """Return the log of the time span, capped at a day. A headline lasts minutes, and a channel's logo indefinitely."""
    undated = pictures["start"] if np.ptp(pictures["recording"]) == 0 else np.nan
    return math.log1p(np.minimum(np.ptp(np.where(np.isnan(pictures["time"]), undated, pictures["time"])), 86400) / 60)
