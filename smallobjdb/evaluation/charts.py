"""Line charts, as the coordinates that templates/chart.html draws in SVG."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 18, 10, HEIGHT - 42

Points = Iterable[tuple[float, float]]


@dataclass(frozen=True)
class ChartAxis:
    title: str
    maximum: float = 1.0
    logarithmic: bool = False
    """A logarithmic axis starts at 1, and a linear one at 0."""

    def to_fraction(self, value: float) -> float:
        return math.log(max(value, 1)) / math.log(self.maximum) if self.logarithmic else value / self.maximum

    def compute_ticks(self) -> list[float]:
        if not self.logarithmic:
            return [self.maximum * step / 5 for step in range(6)]
        return [tick for power in range(10) for tick in (10**power, 3 * 10**power) if tick <= self.maximum]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: ChartAxis
    y: ChartAxis
    series: Mapping[str, Points]
    frame = WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM

    def project_x(self, value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * self.x.to_fraction(value), 1)

    def project_y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * self.y.to_fraction(value), 1)

    def project_series(self) -> dict[str, list[tuple[float, float]]]:
        return {
            name: [(self.project_x(x), self.project_y(y)) for x, y in points] for name, points in self.series.items()
        }
