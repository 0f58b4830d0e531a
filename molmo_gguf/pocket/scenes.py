"""Seeded scenes of coloured shapes: all that the pocket model knows of the world."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

Point = tuple[float, float]
Rgb = tuple[int, ...]

COLOURS: dict[str, Rgb] = {
    "red": (222, 60, 54),
    "green": (52, 164, 88),
    "blue": (48, 112, 222),
    "yellow": (240, 186, 32),
    "purple": (146, 72, 190),
}
# The distances from a shape's centre to its corners, in turn, and the angle of the first corner from the top.
KINDS: dict[str, tuple[list[float], float]] = {
    "circle": ([0.88] * 48, 0.0),
    "square": ([1.1] * 4, math.pi / 4),
    "triangle": ([1.08] * 3, 0.0),
    "star": ([1.08, 0.52] * 5, 0.0),
}
FIRST_TRAINING_SEED = 1_000_000
"""Training never sees a scene with a smaller seed."""

_PAPER = (244, 242, 236)
_MARGIN = 0.15
_SPACING = 0.27


@dataclass(frozen=True)
class Shape:
    """Positions and lengths are fractions of the picture's side."""

    colour: str
    kind: str
    x: float
    y: float
    radius: float
    fill: Rgb

    @property
    def name(self) -> str:
        return f"{self.colour} {self.kind}"

    def corners(self) -> list[Point]:
        reaches, first = KINDS[self.kind]
        step = math.tau / len(reaches)
        polar = ((self.radius * reach, first + i * step) for i, reach in enumerate(reaches))
        return [(self.x + r * math.sin(angle), self.y - r * math.cos(angle)) for r, angle in polar]

    def contains(self, x: float, y: float) -> bool:
        corners = self.corners()
        crossings = sum(
            (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)
            for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True)
        )
        return crossings % 2 == 1


@dataclass(frozen=True)
class Scene:
    shapes: tuple[Shape, ...]
    paper: Rgb

    @property
    def target(self) -> Shape:
        """The shape to ask for. Another has its colour and a third its kind, so both words matter."""
        return self.shapes[0]

    def draw(self, side: int = 560, oversample: int = 2) -> Image.Image:
        large = side * oversample
        image = Image.new("RGB", (large, large), self.paper)
        pen = ImageDraw.Draw(image)
        for shape in self.shapes:
            pen.polygon([(x * large, y * large) for x, y in shape.corners()], shape.fill)
        return image.reduce(oversample)


def make_scene(seed: int) -> Scene:
    """Four to six shapes, no two with the same name."""
    rng = random.Random(seed)
    colour, other_colour = rng.sample(list(COLOURS), 2)
    kind, other_kind = rng.sample(list(KINDS), 2)
    names = [(colour, kind), (colour, other_kind), (other_colour, kind)]
    names += rng.sample([(c, k) for c in COLOURS for k in KINDS if (c, k) not in names], rng.randint(1, 3))
    shapes = (
        Shape(c, k, x, y, rng.uniform(0.105, 0.128), _vary(COLOURS[c], 14, rng))
        for (c, k), (x, y) in zip(names, _places(len(names), rng), strict=True)
    )
    return Scene(tuple(shapes), _vary(_PAPER, 8, rng))


def _vary(colour: Rgb, most: int, rng: random.Random) -> Rgb:
    return tuple(channel + rng.randint(-most, most) for channel in colour)


def _places(count: int, rng: random.Random) -> list[Point]:
    """Centres far enough apart that no shapes touch. A crowded start can leave no room: then begin again."""
    while True:
        places: list[Point] = []
        for _ in range(60):
            x, y = rng.uniform(_MARGIN, 1 - _MARGIN), rng.uniform(_MARGIN, 1 - _MARGIN)
            if all(abs(x - u) >= _SPACING or abs(y - v) >= _SPACING for u, v in places):
                places.append((x, y))
                if len(places) == count:
                    return rng.sample(places, count)
