"""Pieces of HTML, from the macros in page.html."""

import base64
import io
import re
from collections.abc import Sequence

import jinja2
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from bdh.analysis.selectivity import Selective
from bdh.errors import Error

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_MACROS = jinja2.Environment(loader=jinja2.PackageLoader("bdh.analysis", "."), autoescape=True).get_template(
    "page.html"
)


class Html(str):
    """Markup that a notebook shows as a page. Jinja's own class would escape the strings that users add to it."""

    def _repr_html_(self) -> str:
        return str(self)

    __html__ = _repr_html_


def _render(macro: str, *arguments: object) -> Html:
    return Html(_UNPRINTABLE.sub("\ufffd", getattr(_MACROS.module, macro)(*arguments)))


def coloured_text(tokens: Sequence[str], values: Float[np.ndarray, " T"]) -> Html:
    """Shades each token of a text by a value, darker for higher. Pointing at one shows its value.

    Args:
        tokens: the text of each token, such as `Reading.tokens`.
        values: one a token, such as `Reading.surprise`. The shades span their 2nd to 98th percentile.

    Returns:
        A string of HTML, which a notebook shows as a page.

    Example:
        >>> markup = coloured_text(["3", " dragons"], np.array([0.5, 4.0]))
        >>> 'title="4"> dragons</span>' in markup
        True
    """
    values = np.asarray(values, float)
    if values.shape != (len(tokens),):
        raise Error(f"there are {len(tokens)} tokens, but values of shape {values.shape}")
    low, high = np.percentile(values[np.isfinite(values)], [2, 98]) if np.isfinite(values).any() else (0, 1)
    shades = np.nan_to_num(np.clip((values - low) / (high - low or 1), 0, 1))
    spans, waiting = [], []
    for index, token in enumerate(tokens):
        waiting.append(index)
        if token:  # a character of several bytes takes the highest of their values
            top, waiting = max(waiting, key=shades.__getitem__), []
            spans.append((token, 0.8 * shades[top], values[top]))
    return _render("coloured_text", spans, low, high)


def picture(figure: Figure, description: str) -> Html:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=110)
    return _render("picture", base64.b64encode(data.getvalue()).decode(), description)


def contexts(neurons: Sequence[Selective]) -> Html:
    return _render("contexts", neurons)


def section(title: str, explanation: str, *parts: Html) -> Html:
    return _render("section", title, explanation, parts)


def document(title: str, summary: str, sections: Sequence[Html]) -> str:
    return _render("document", title, summary, sections)
