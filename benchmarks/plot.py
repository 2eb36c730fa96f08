"""`python -m benchmarks.plot`: draws the ratios to other brokers as an SVG picture."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TextIO
from xml.sax.saxutils import escape

import click

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 940, 350, 780, 84, 42
_INK, _FAINT, _GRID = "#1f2328", "#59636e", "#e1e4e8"
_MET, _MISSED, _UNJUDGED = "#1f6fb2", "#d1691b", "#8c959f"


def draw(figures: Sequence[Mapping[str, Any]], version: str) -> str:
    """The scale is logarithmic, so that half as good and twice as good are equally far from 1."""
    values = [each["value"] for each in figures]
    values += [each["target"][1] for each in figures if each["target"]]
    low = math.floor(math.log2(min(0.5, *values)))
    high = math.ceil(math.log2(max(2, *values)))
    rows: list[str | Mapping[str, Any]] = []
    for heading, group in itertools.groupby(figures, lambda each: str(each["heading"])):
        rows += [heading, *group]
    bottom = _TOP + _ROW * len(rows)

    def x_of(ratio: float) -> float:
        return round(_LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 28, "MeshMQ against other brokers", size=17, weight="bold"),
        _text(
            16,
            48,
            f"{version}. Right of 1\N{MULTIPLICATION SIGN}, MeshMQ is better. "
            "A diamond marks the target.",
            colour=_FAINT,
        ),
    ]
    for power in range(low, high + 1):
        x = x_of(2.0**power)
        shapes.append(_line(x, _TOP - 4, bottom, _GRID))
        shapes.append(_text(x, _TOP - 10, _times(2.0**power), colour=_FAINT, anchor="middle"))
    for number, figure in enumerate(rows):
        y = _TOP + _ROW * number + _ROW // 2
        if isinstance(figure, str):
            shapes.append(_text(16, y + 8, figure, weight="bold"))
            continue
        start, end = sorted((1, figure["value"]))
        colour = {True: _MET, False: _MISSED, None: _UNJUDGED}[figure["met"]]
        shapes += [
            _text(16, y - 2, figure["name"]),
            _text(16, y + 13, f"against {figure['against']}", size=11, colour=_FAINT),
            f'<rect x="{x_of(start)}" y="{y - 10}" width="{x_of(end) - x_of(start):.1f}" '
            f'height="20" fill="{colour}"/>',
            _text(_RIGHT + 62, y + 5, _times(figure["value"]), weight="bold", anchor="end"),
        ]
        if figure["target"]:
            bound = figure["target"][1]
            verdict = f"{'meets' if figure['met'] else 'misses'} {_times(bound)}"
            shapes += [
                _text(_RIGHT + 72, y + 5, verdict, colour=colour),
                f'<path d="M{x_of(bound)} {y - 7}l7 7-7 7-7-7z" fill="{_INK}" stroke="white"/>',
            ]
    shapes.append(_line(x_of(1), _TOP - 4, bottom, _INK))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 12}" '
        f'width="{_WIDTH}" height="{bottom + 12}" role="img" font-family="sans-serif">\n'
        "<title>Ratios of MeshMQ to other brokers</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


def _times(ratio: float) -> str:
    return f"{ratio:.3g}\N{MULTIPLICATION SIGN}"


def _line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<path d="M{x} {top}V{bottom}" stroke="{colour}"/>'


def _text(
    x: float,
    y: float,
    text: str,
    *,
    size: int = 13,
    colour: str = _INK,
    weight: str = "normal",
    anchor: str = "start",
) -> str:
    return (
        f'<text x="{x}" y="{y}" font-size="{size}" font-weight="{weight}" fill="{colour}" '
        f'text-anchor="{anchor}">{escape(text)}</text>'
    )


@click.command()
@click.argument("results", type=click.File(encoding="utf-8"), nargs=-1, required=True)
@click.option("--output", type=click.File("w", encoding="utf-8"), default="-", metavar="FILE")
def main(results: tuple[TextIO, ...], output: TextIO) -> None:
    """Draw what `python -m benchmarks --json` printed. A later file's row replaces an earlier's."""
    figures: dict[tuple[str, ...], Mapping[str, Any]] = {}
    version = ""
    for file in results:
        try:
            # `make` prints its commands first.
            report = json.loads(file.read().strip().rpartition("\n")[2])
            ratios = [each for each in report["figures"] if each["against"]]
            figures |= {(each["heading"], each["name"], each["against"]): each for each in ratios}
            version = report["version"]
        except (ValueError, KeyError, TypeError):
            raise click.ClickException(f"{file.name} is not the output of --json.") from None
    if not figures:
        raise click.ClickException("Nothing was compared with another broker. Install one.")
    output.write(draw(list(figures.values()), version))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.plot")
