"""Self-contained HTML pages, built from blocks. Every text is escaped, and nothing is fetched."""

from collections.abc import Iterable, Sequence
from importlib import resources

from markupsafe import Markup

_PAGE = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
</head>
<body>
<main>
<h1>{title}</h1>
{body}
</main>
</body>
</html>
""")


def page(title: str, blocks: Iterable[Markup]) -> str:
    style = resources.files("fedpriv.reports").joinpath("page.css").read_text("utf-8")
    return str(_PAGE.format(title=title, style=Markup(style), body=Markup("\n").join(blocks)))


def heading(text: str) -> Markup:
    return _tag("h2", text)


def paragraph(text: str) -> Markup:
    return _tag("p", text)


def preformatted(text: str) -> Markup:
    return _tag("pre", text)


def bullets(items: Iterable[str]) -> Markup:
    return _tag("ul", *(_tag("li", item) for item in items))


def folded(summary: str, *blocks: Markup) -> Markup:
    """Blocks that the reader opens with a click."""
    return _tag("details", _tag("summary", summary), *blocks)


def facts(pairs: Iterable[tuple[str, object]]) -> Markup:
    """Headline figures, each under its name."""
    cards = (_tag("div", _tag("dt", name), _tag("dd", cell_text(value))) for name, value in pairs)
    return _tag("dl", *cards)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A table that scrolls sideways by itself. Columns of numbers are set to the right."""
    body = list(rows)
    numeric = [
        all(row[column] is None or isinstance(row[column], int | float) for row in body)
        for column in range(len(header))
    ]

    def line(tag: str, cells: Sequence[str]) -> Markup:
        cell = Markup("<{0}{1}>{2}</{0}>")
        pairs = zip(cells, numeric, strict=True)
        marks = {True: Markup(' class="number"'), False: ""}
        return _tag("tr", *(cell.format(tag, marks[right], text) for text, right in pairs))

    # A config key is one long word, which would push the results out of sight.
    titles = [Markup(".<wbr>").join(title.split(".")) for title in header]
    lines = (line("td", [cell_text(value) for value in row]) for row in body)
    parts = _tag("thead", line("th", titles)), _tag("tbody", *lines)
    return Markup('<div class="scrolls" tabindex="0">{}</div>').format(_tag("table", *parts))


def figures(plots: Iterable[tuple[str, str]]) -> Markup:
    """(SVG, caption) pairs, side by side where there is room. The SVG must be `plot_svg`'s own."""
    drawn = (_tag("figure", Markup(svg), _tag("figcaption", caption)) for svg, caption in plots)
    return Markup('<div class="figures">{}</div>').format(Markup("\n").join(drawn))


def cell_text(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def _tag(name: str, *content: str) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(name, Markup("").join(content))
