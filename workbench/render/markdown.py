"""Render a model's Markdown as HTML in which nothing runs and nothing is fetched."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound


class _Parser(MarkdownIt):
    """This parser allows only http, https and mailto links."""

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


@lru_cache(maxsize=64)  # a streaming reply repeats its finished code blocks
def _highlight(code: str, language: str, _attributes: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="wb-"))


def _image_as_text(_renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return escape(f"![{tokens[index].content}]({tokens[index].attrs['src']})")


def _text(_renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Keep line breaks and indentation, since small models often write code with no fence around it."""
    return re.sub(r"\n( *)", lambda line: "<br>\n" + "&nbsp;" * len(line[1]), escape(tokens[index].content))


def _link(_renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return f'<a href="{escape(str(tokens[index].attrs["href"]))}" target="_blank" rel="noopener noreferrer">'


@cache
def _parser() -> MarkdownIt:
    parser = _Parser("js-default", {"html": False, "highlight": _highlight})
    parser.disable("reference")  # it would swallow lines such as "[1]: https://example.org"
    parser.disable("newline")
    parser.add_render_rule("text", _text)
    parser.add_render_rule("image", _image_as_text)
    parser.add_render_rule("link_open", _link)
    return parser


def to_html(text: str) -> str:
    return f'<div class="wb-prose">{_parser().render(text)}</div>'
