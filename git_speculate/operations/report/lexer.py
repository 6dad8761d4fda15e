"""The syntax highlighter, which diff_data.py runs as a subprocess.

It reads [[file name, text], ...], and prints a line of JSON with the tokens of each text, or an
empty list if it cannot highlight that text.
"""

import json
import re
import sys
from functools import cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Generic, Keyword, Literal, Name, Operator, String, _TokenType
from pygments.util import ClassNotFound

# The first match applies. Each letter is a class in report.css.
_CSS_CLASSES = (
    (Comment.Preproc, "k"),
    (Comment, "c"),
    (Keyword.Constant, "n"),
    (Keyword, "k"),
    (Operator.Word, "k"),
    (String, "s"),
    (Literal, "n"),
    (Name.Function, "f"),
    (Name.Class, "f"),
    (Name.Decorator, "f"),
    (Name.Tag, "k"),
    (Name.Builtin, "n"),
    (Name.Attribute, "n"),
    (Generic.Heading, "f"),
    (Generic.Subheading, "f"),
)


@cache
def _get_css_class(token_type: _TokenType) -> str:
    ancestors = token_type.split()
    return next((name for parent, name in _CSS_CLASSES if parent in ancestors), " ")


@cache
def _find_lexer(file_name: str) -> Lexer | None:
    try:
        return get_lexer_for_filename(file_name)
    except ClassNotFound:
        return None


def _tokenize_lines(file_name: str, text: str) -> list[list[str]]:
    if (lexer := _find_lexer(file_name)) is None:
        return []
    # Unlike `get_tokens`, this preserves line endings and tabs.
    tokens = list(lexer.get_tokens_unprocessed(text))
    if "".join(value for _, _, value in tokens) != text:  # a few lexers drop or add text
        return []
    lines: list[list[str]] = [[]]
    for _, token_type, value in tokens:
        css_class = _get_css_class(token_type)
        for fragment in re.findall(r"[^\n]*\n|[^\n]+", value):
            line = lines[-1]
            if line and (line[-1][0] == css_class or fragment.isspace()):
                line[-1] += fragment
            else:
                line.append(css_class + fragment)
            if fragment.endswith("\n"):
                lines.append([])
    return lines


if __name__ == "__main__":
    for name, text in json.load(sys.stdin.buffer):
        print(json.dumps(_tokenize_lines(name, text)), flush=True)
