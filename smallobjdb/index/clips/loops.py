"""Loops: footage that is played several times back to back, and so matches itself at every multiple of its period."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from smallobjdb.index.clips.alignment import SequenceComparison, normalise_signatures
from smallobjdb.index.clips.matches import STEP_SECONDS, SequenceMatch
from smallobjdb.index.clips.sequences import FrameSequence
from smallobjdb.index.clips.signatures import compute_signatures
from smallobjdb.index.clips.viewports import Viewport

_MIN_PERIOD_SECONDS = 1.0
_MIN_LOOP_PLAYS = 2.5
# Autocorrelation is scaled so that its median is 0. Fast motion lowers a peak that falls between two samples.
_MIN_PEAK, _MAX_TROUGH = 0.4, 0.2
_MIN_COVERAGE = 0.7  # of the loop, by matches at its period
_MAX_SAMPLES = 128
_PEAK_RADIUS = 3  # steps


def align_at_period(
    comparison: SequenceComparison, match: SequenceMatch
) -> tuple[SequenceComparison, list[SequenceMatch]] | None:
    """If `match`, which is within one timeline, lies in a loop, return the matches of each play with the previous."""
    footage, viewport = comparison.query.footage, comparison.query_viewport
    start, end = np.subtract(comparison.get_span(match), match.offset).tolist()
    if match.offset + end > start - 1:  # The two sides overlap, so the earlier side is periodic too.
        start = max(start + match.offset, footage.start)
    for period in _estimate_periods(footage, viewport, start, end):
        realigned = SequenceComparison(
            comparison.query, footage, viewport, viewport, (-period - STEP_SECONDS, -period + STEP_SECONDS)
        )
        matches = [replace(other, offset=-period) for other in realigned.find_matches() if other.confidence >= 0.5]
        if sum(np.ptp(realigned.get_span(other)) for other in matches) > _MIN_COVERAGE * (end - start - period):
            return realigned, matches
    return None


def _estimate_periods(footage: FrameSequence, viewport: Viewport, start: float, end: float) -> Iterator[float]:
    """Yield the lags, shortest first, at every multiple of which the autocorrelation over [start, end) peaks."""
    lag_count = int((end - start) / STEP_SECONDS / _MIN_LOOP_PLAYS) + _PEAK_RADIUS + 1
    samples = np.flatnonzero((start + lag_count * STEP_SECONDS <= footage.times) & (footage.times < end))[
        -_MAX_SAMPLES:
    ]
    min_lag = round(_MIN_PERIOD_SECONDS / STEP_SECONDS) - 1
    if lag_count <= min_lag + _PEAK_RADIUS or not len(samples):
        return
    vectors = normalise_signatures(compute_signatures(footage.spectra, viewport))
    positions = np.interp(
        footage.times[samples, None] - STEP_SECONDS * np.arange(lag_count), footage.times, range(len(vectors))
    )
    similarities, fractions, indices = vectors[samples] @ vectors.T, positions % 1, positions.astype(np.int64)
    before, after = (np.take_along_axis(similarities, (indices + k).clip(max=len(vectors) - 1), 1) for k in (0, 1))
    autocorrelation = (before + fractions * (after - before)).mean(axis=0)
    baseline = np.median(autocorrelation)
    scaled = (autocorrelation - baseline) / (1 + 1e-6 - baseline)
    is_peak = (scaled[1:-1] >= np.maximum(scaled[:-2], scaled[2:])) & (scaled[1:-1] > _MIN_PEAK)
    for lag in (np.flatnonzero(is_peak & (np.minimum.accumulate(scaled)[1:-1] < _MAX_TROUGH)) + 1).tolist():
        period, peaks = float(lag), list[int]()
        while (centre := round((len(peaks) + 1) * period)) + _PEAK_RADIUS < lag_count and lag >= min_lag:
            peaks.append(
                centre - _PEAK_RADIUS + int(scaled[centre - _PEAK_RADIUS : centre + _PEAK_RADIUS + 1].argmax())
            )
            period = float(np.sum(peaks) / np.arange(1, len(peaks) + 1).sum())  # Later peaks refine the period.
        if peaks and scaled[peaks].min() > _MIN_PEAK:
            yield period * STEP_SECONDS
