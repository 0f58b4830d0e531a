"""The table and the chart, from whichever runs have been measured."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarking.timing import Cost

Costs = Mapping[str, Cost]


class Race(NamedTuple):
    key: str
    label: str
    factor: int | None  # how many times faster we aim to be


_CONVERSIONS = [
    Race("f16", "BF16 to F16", 3),
    Race("q8_0", "BF16 to Q8_0", 6),
    Race("q4_k_m", "BF16 to Q4_K_M", 5),
    Race("fp8", "FP8 to Q8_0", 5),
    Race("convrot", "ConvRot INT8 to Q8_0", None),
]
_IMAGES = ("Molmo-7B-D", "Molmo2-4B")
_SCALED = {
    "narrow": "Q8_0 at a tenth of the width",
    "layers": "The same, 10x the layers",
    "vocabulary": "The same, 10x the vocabulary",
}
_MOST_MEMORY, _MOST_IMAGE_MEMORY = 512e6, 1e9
_LIMITS = {"help": ("`--help`", 0.3), "dry run": ("`--dry-run`", 1.5)}


def _time(cost: Cost | None) -> str:
    return "" if cost is None else f"{cost.seconds:.{2 if cost.seconds < 3 else 1}f} s"


def _memory(cost: Cost | None) -> str:
    return "" if cost is None else f"{cost.peak_bytes / 1e6:,.0f} MB"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _conversion_rows(costs: Costs) -> Iterator[list[str]]:
    for key, label in {"cat": "`cat` of the checkpoint", "cat and sync": "`cat`, then `sync`"}.items():
        if key in costs:
            yield [label, _time(costs[key]), "", "", "", "", ""]
    for key, label, factor in _CONVERSIONS:
        ours, theirs, ratio, target = costs.get(f"{key} ours"), costs.get(f"{key} theirs"), "", ""
        if ours and theirs and factor:
            ratio = f"{theirs.seconds / ours.seconds:.1f}x"
            target = _verdict(f"{factor}x", theirs.seconds >= factor * ours.seconds)
        if ours or theirs:
            yield [label, _time(theirs), _time(ours), ratio, target, _memory(theirs), _memory(ours)]


def _other_rows(costs: Costs) -> Iterator[list[str]]:
    for key, (label, most) in _LIMITS.items():
        if cost := costs.get(key):
            yield [label, _time(cost), _memory(cost), _verdict(f"{most} s", cost.seconds <= most)]
    for outtype in ("q8_0", "q4_k_m"):
        if cost := costs.get(f"{outtype} verify"):
            met = cost.seconds <= 2 * costs["q8_0 ours"].seconds and cost.peak_bytes <= _MOST_MEMORY
            target = _verdict("twice the Q8_0 conversion, 512 MB", met)
            yield [f"`verify` of {outtype.upper()}", _time(cost), _memory(cost), target]
    for key, label in _SCALED.items():
        if cost := costs.get(f"{key} ours"):
            yield [label, _time(cost), _memory(cost), _verdict("512 MB", cost.peak_bytes <= _MOST_MEMORY)]


def _image_rows(costs: Costs) -> Iterator[list[str]]:
    for name in _IMAGES:
        if (ours := costs.get(f"{name} ours")) and (theirs := costs.get(f"{name} theirs")):
            speed = _verdict("no slower", ours.seconds <= theirs.seconds)
            memory = _verdict("1 GB", ours.peak_bytes <= _MOST_IMAGE_MEMORY)
            yield [name, _time(theirs), _time(ours), _memory(ours), f"{speed}; {memory}"]


def tables(costs: Costs) -> str:
    parts = {
        "Work | llama.cpp's tools | Ours | Speed-up | Target | Their memory | Our memory": _conversion_rows,
        "Work | Time | Memory | Target": _other_rows,
        "Image encoding | PyTorch F32 | llama.cpp F16 | Memory beyond the weights | Target": _image_rows,
    }
    texts = []
    for head, make_rows in parts.items():
        if rows := list(make_rows(costs)):
            rows = [head.split(" | "), ["---"] * len(rows[0]), *rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            texts.append("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows))
    return "\n\n".join(texts)


def draw(costs: Costs, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    races = [race for race in _CONVERSIONS if {f"{race.key} ours", f"{race.key} theirs"} & costs.keys()]
    figure = Figure(figsize=(8, 1.4 + 0.55 * len(races)), layout="constrained")
    axes = figure.subplots()
    sides = [("theirs", "llama.cpp's tools", "#a8adb4", -0.2), ("ours", "molmo-gguf", "#1f6fd0", 0.2)]
    for side, label, colour, shift in sides:
        bars = {n + shift: cost for n, race in enumerate(races) if (cost := costs.get(f"{race.key} {side}"))}
        drawn = axes.barh(
            list(bars), [cost.seconds for cost in bars.values()], 0.38, color=colour, label=label
        )
        axes.bar_label(drawn, [_time(cost) for cost in bars.values()], padding=4)
    if "cat" in costs:
        line = f"cat of the checkpoint, {_time(costs['cat'])}"
        axes.axvline(costs["cat"].seconds, color="#444", linestyle=":", linewidth=1, label=line, zorder=0)
    axes.set_yticks(range(len(races)), [race.label for race in races])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("seconds, text model and mmproj together")
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
