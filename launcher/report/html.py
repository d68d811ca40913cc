"""The pieces of a page. Text is escaped unless it is `Html`, so users' names can never become markup."""

from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e3e7ec }
th:first-child, td:first-child { text-align: left }
.bar { min-width: 8rem; background: linear-gradient(to right, #bcd6f0 var(--share), transparent var(--share)) }
.bar { border-left: .5rem solid white }
.words { text-align: left; overflow-wrap: break-word; max-width: 26rem }
.wide { overflow-x: auto }
svg { max-width: 100%; font-size: 12px }
"""


class Html(str):
    """Markup that this package built."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An HTML element. In attribute names, a trailing underscore is dropped and other underscores become hyphens."""
    shown = "".join(_attribute(key, value) for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{shown}>{inner}</{name}>")


def _attribute(key: str, value: object) -> str:
    name = key.rstrip("_").replace("_", "-")
    return f' {name}="{escape(str(value))}"'


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """An HTML table. A cell that is `Html` must be a whole `td` or `th`."""
    lines = [tag("tr", *(name if isinstance(name, Html) else tag("th", name) for name in header))]
    for row in rows:
        cells = [cell if isinstance(cell, Html) else tag("td", cell) for cell in row]
        lines.append(tag("tr", *cells))
    return tag("div", tag("table", *lines), class_="wide")


def bar_cell(text: str, share: float) -> Html:
    """A table cell with `text` over a bar that fills this share of it."""
    return tag("td", text, class_="bar", style=f"--share: {share:.1%}")


def words_cell(text: object, name: str = "td") -> Html:
    """A table cell for words, which are set flush left and may wrap."""
    return tag(name, text, class_="words")


def page(title: str, *sections: Html, style: str = "") -> str:
    """A whole HTML document, which needs no other file. `style` is further CSS."""
    meta = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", meta, tag("title", title), tag("style", Html(_STYLE + style)))
    body = tag("body", tag("h1", title), *sections)
    return "<!doctype html>\n" + tag("html", head, body, lang="en")
