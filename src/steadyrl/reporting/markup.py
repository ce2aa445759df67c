"""HTML builders that escape every string that is not a `Markup`."""

import base64
import html
import io
import re
from collections.abc import Iterable, Sequence

from markdown_it import MarkdownIt
from matplotlib.figure import Figure


class Markup(str):
    """Trusted HTML, which is inserted without escaping."""


def render_tag(name: str, *children: object, **attributes: str) -> Markup:
    """Render an HTML element. Pass the `class` attribute as `class_`."""
    attribute_text = "".join(
        f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items()
    )
    return Markup(f"<{name}{attribute_text}>{join_markup(children)}</{name}>")


def join_markup(parts: Iterable[object]) -> Markup:
    return Markup(
        "".join(part if isinstance(part, Markup) else html.escape(str(part)) for part in parts)
    )


def render_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    head = render_tag("tr", *(render_tag("th", cell) for cell in header))
    body = (render_tag("tr", *(render_tag("td", cell) for cell in row)) for row in rows)
    return render_tag("table", render_tag("thead", head), render_tag("tbody", *body))


def render_svg(figure: Figure) -> Markup:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    _, start_tag, content = buffer.getvalue().partition("<svg")
    # Two decimals in path coordinates exceed screen resolution, and reduce the size by a third.
    content = re.sub(r' d="[^"]*"', lambda match: re.sub(r"(\.\d\d)\d+", r"\1", match[0]), content)
    return Markup(start_tag + content)


def render_png(content: bytes, description: str) -> Markup:
    data = base64.b64encode(content).decode()
    return Markup(f'<img alt="{html.escape(description)}" src="data:image/png;base64,{data}">')


def render_markdown(text: str) -> Markup:
    """Render Markdown without raw HTML, links or images, so it cannot run or fetch anything."""
    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["link", "autolink"])
    parser.add_render_rule("image", lambda *_: "")
    return Markup(parser.render(text))
