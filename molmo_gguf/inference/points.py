"""Reading points out of a model's answer. What is not well formed is reported, never repaired.

Molmo     <point x="12.5" y="40.0" alt="cup">cup</point>, <points x1=".." y1=".." x2=..>; percent
Molmo2    <points coords="1 1 125 400;2 2 500 100">cups</points>, and <tracks>; thousandths. Each group is
          an image's number or a time, then triples of id, x and y
MolmoWeb  {"action": {"name": "click", "x": 12.5, "y": 40.0}}; percent
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    x: float  # pixels from the left of the picture as a viewer shows it
    y: float  # pixels from its top
    label: str
    id: int  # from 1; a tracked object keeps its id from frame to frame
    image: int = 0  # which of the images, from 0
    time: float | None = None  # seconds into a video


@dataclass(frozen=True)
class Pointing:
    points: list[Point]
    count: int | None  # the total that the answer states, if it states one
    text: str  # the answer itself
    problems: list[str]  # what could not be read; empty for a well-formed answer


@dataclass(frozen=True)
class Canvas:
    """What the model was shown."""

    sizes: Sequence[tuple[int, int]]  # width and height of each image, or of the video
    is_video: bool = False
    seconds: float | None = None


CUT_OFF = "the answer was cut off; raise --max-tokens"


class _MalformedError(ValueError):
    pass


_OPENING = re.compile(r"<(points?|tracks)\b")
# Ai2's formatter does not escape quotes in `alt`, so a value runs to the quote that ends the attribute.
_ATTRIBUTE = re.compile(r'\s+(\w+)="(.*?)"(?=\s+\w+="|\s*/?>)', re.DOTALL)
_END = re.compile(r"\s*(?:/>|>(.*)</(\w+)>)", re.DOTALL)
_DECIMAL = re.compile(r"[0-9]{1,6}(\.[0-9]{1,20})?")
_GROUP = re.compile(r"[0-9]{1,6}(\.[0-9]{1,6})?( [0-9]{1,6} [0-9]{3,4} [0-9]{3,4})+")
# A total after the last tag, before the first, or alone. The same words inside a label are none of these.
_COUNT = re.compile(
    r"(?:shows a total of|total number is:) ([0-9]{1,9})\.?$|^There are ([0-9]{1,9}) <|^([0-9]{1,9})\.?$"
)
_NONE = re.compile(r"(There are none|There is none|No tracks available|This isn't in the image)\.?", re.I)
_TIME_SLACK = 0.5  # a container's length and its last frame's rounded time need not agree


def parse_points(text: str, canvas: Canvas) -> Pointing:
    points: list[Point] = []
    problems: list[str] = []
    starts = [match.start() for match in _OPENING.finditer(text)]
    pieces = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=False)]
    is_action = not pieces and text.lstrip().startswith("{")
    for piece in [text] if is_action else pieces:
        try:
            points += _action(piece, canvas) if is_action else _tag(piece, canvas, len(points), problems)
        except _MalformedError as error:
            problems.append(f"{error}, in {_excerpt(piece)}")
    return summarise(text, points, problems, bool(pieces) or is_action)


def summarise(text: str, points: list[Point], problems: list[str], tried: bool) -> Pointing:
    """Set the points against what the answer says. `tried` is whether it holds any attempt at pointing."""
    count, problems = _stated_count(text.strip()), list(problems)
    if not tried and count is None:
        problems.append(f"the model answered without pointing: {_excerpt(text)}")
    elif tried and not problems and count not in (None, len(points)):
        problems.append(f"the answer counts {count} but points at {len(points)}")
    return Pointing(points, count, text, problems)


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 120 else text[:117] + "...")


def _stated_count(text: str) -> int | None:
    if _NONE.fullmatch(text):
        return 0
    match = _COUNT.search(text)
    return int("".join(match.groups(""))) if match else None


def _tag(piece: str, canvas: Canvas, before: int, problems: list[str]) -> list[Point]:
    """The points of one tag. A bad point among good ones is added to `problems` and left out."""
    name = re.split(r"\W", piece[1:], maxsplit=1)[0]
    attributes: dict[str, str] = {}
    at = 1 + len(name)
    while attribute := _ATTRIBUTE.match(piece, at):
        if attribute[1] in attributes:
            raise _MalformedError(f"{attribute[1]} is given twice")
        attributes[attribute[1]], at = attribute[2], attribute.end()
    closing = f"</{name}>"
    end = _END.match("".join(piece[at:].partition(closing)[:2]))
    if not end or end[2] not in (None, name):
        raise _MalformedError("a tag is unfinished or malformed")
    label = (end[1] or attributes.get("alt", "")).strip()
    attributes.pop("alt", None)
    found = (
        _thousandths(attributes["coords"], canvas)
        if "coords" in attributes
        else _percent(attributes, canvas, before)
    )
    points = []
    for mark in found:
        try:
            points.append(_placed(mark, label, canvas))
        except _MalformedError as error:
            problems.append(f"{error}, in {_excerpt(piece)}")
    return points


@dataclass(frozen=True)
class _Mark:
    id: int
    x: float
    y: float
    scale: int  # the value of the right and bottom edges
    image: int = 0
    time: float | None = None


def _thousandths(coords: str, canvas: Canvas) -> Iterator[_Mark]:
    for group in map(str.strip, re.split(r"[;\t:,]", coords)):
        if not _GROUP.fullmatch(group):
            raise _MalformedError(
                f"{_excerpt(group)} is not an image or a time followed by triples of id, x and y"
            )
        head, *numbers = map(float, group.split())
        if not canvas.is_video and not head.is_integer():
            raise _MalformedError(f"the time {head:g} is given for a still image")
        image, time = (0, head) if canvas.is_video else (int(head) - 1, None)
        for at in range(0, len(numbers), 3):
            yield _Mark(int(numbers[at]), numbers[at + 1], numbers[at + 2], 1000, image, time)


def _percent(attributes: dict[str, str], canvas: Canvas, before: int) -> Iterator[_Mark]:
    _need_one_image(canvas)
    suffixes = [name[1:] for name in attributes if name.startswith("x")]
    if not suffixes or set(attributes) != {axis + suffix for suffix in suffixes for axis in "xy"}:
        raise _MalformedError("the coordinates are not pairs of x and y")
    for number, suffix in enumerate(suffixes, before + 1):
        x, y = (attributes[axis + suffix].strip() for axis in "xy")
        if not (_DECIMAL.fullmatch(x) and _DECIMAL.fullmatch(y)):
            raise _MalformedError(f"x{suffix} or y{suffix} is not a number from 0 to 100")
        yield _Mark(number, float(x), float(y), 100)


def _action(text: str, canvas: Canvas) -> list[Point]:
    _need_one_image(canvas)
    try:
        reply = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        raise _MalformedError("the action is not valid JSON") from None
    action = reply["action"] if isinstance(reply.get("action"), dict) else reply
    pairs = [(action.get(f"{end}x"), action.get(f"{end}y")) for end in ("", "from_", "to_")]
    pairs = [pair for pair in pairs if pair != (None, None)]
    if not pairs or not all(isinstance(value, float) for pair in pairs for value in pair):
        raise _MalformedError("the action has no position")
    marks = [_Mark(number, x, y, 100) for number, (x, y) in enumerate(pairs, 1)]
    return [_placed(mark, str(action.get("name", "")), canvas) for mark in marks]


def _need_one_image(canvas: Canvas) -> None:
    if canvas.is_video or len(canvas.sizes) != 1:
        raise _MalformedError("the answer does not say which image or frame it means")


def _placed(mark: _Mark, label: str, canvas: Canvas) -> Point:
    if not 0 <= mark.image < len(canvas.sizes):
        raise _MalformedError(f"point {mark.id} is in image {mark.image + 1} of {len(canvas.sizes)}")
    if not (0 <= mark.x <= mark.scale and 0 <= mark.y <= mark.scale):
        raise _MalformedError(f"point {mark.id} lies outside the picture")
    if mark.time is not None and canvas.seconds is not None and mark.time > canvas.seconds + _TIME_SLACK:
        raise _MalformedError(f"point {mark.id} is at {mark.time:g} s, after the video's end")
    width, height = canvas.sizes[mark.image]
    x, y = round(mark.x * width / mark.scale, 3), round(mark.y * height / mark.scale, 3)
    return Point(x, y, label, mark.id, mark.image, mark.time)
