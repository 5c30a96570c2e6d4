"""Parsing the text definitions of nets and solvers, with the line number of each field."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from optim.files import PathLike
from optim.validation import prefix_errors

from .schema import Message, create_message, get_v1_type_names, import_protobuf

type FieldPath = tuple[str | int, ...]  # field names and indices, as in ("layer", 2, "top", 0)

MAX_TEXT_LENGTH = 16 << 20
MAX_NESTING_DEPTH = 32

_TOKEN_PATTERN = re.compile(
    r"""
    \#.*                                              # comment
    | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'?   # string
    | (?P<field>\w++)(?=\s*+[:{<]) | \w++
    | (?P<open>[{<]) | (?P<close>[}>]) | (?P<newline>\n)
    """,
    re.VERBOSE,
)
_V1_TYPE_PATTERN = re.compile(r"type\s*:\s*([A-Za-z_]\w*)", re.ASCII)


@dataclass(frozen=True)
class Definition:
    """A parsed message and its source location."""

    message: Message
    file: str
    line_numbers: dict[FieldPath, int]
    path: FieldPath = ()

    def get_child(self, field: str, index: int | None = None) -> Definition:
        """The definition of a nested message. A repeated field requires `index`."""
        value = getattr(self.message, field)
        message = value if index is None else value[index]
        return Definition(message, self.file, self.line_numbers, (*self.path, field, index or 0))

    def get_location(self, field: str = "") -> str:
        """The file and line of `field`, or of the message itself if `field` is not set."""
        line = self.line_numbers.get((*self.path, field, 0), self.line_numbers.get(self.path))
        return self.file if line is None else f"{self.file}, line {line}"


@contextmanager
def locate_errors(location: PathLike) -> Iterator[None]:
    """Prefix `location` to the message of a TypeError, ValueError or OSError."""
    try:
        with prefix_errors(f"{location}: "):
            yield
    except OSError as error:  # formats its own message, which therefore cannot be edited
        raise type(error)(f"{location}: {error}") from error


def read_definition(
    path: PathLike,
    message_type: str,
    allow_unknown_fields: bool = False,
    skipped_messages: Collection[FieldPath] = (),
) -> Definition:
    """Parse a prototxt of a "Net" or a "Solver". `skipped_messages` are read as empty."""
    # Comments occur in any encoding, and the remaining text is ASCII in practice.
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_TEXT_LENGTH + 1)
    if re.search(r"[\0-\x08]", text):
        raise ValueError(
            f"{path} is not a prototxt: it is binary, like a weights file, or encoded as UTF-16. "
            "Pass the text definition, saved as UTF-8"
        )
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"{path} exceeds the limit of {MAX_TEXT_LENGTH >> 20} MB for a prototxt")
    line_numbers, spans = _scan_fields(text, path)
    text = _rewrite_text(text, spans, skipped_messages)
    text_format = import_protobuf("text_format")
    message = create_message(message_type)
    try:
        text_format.Parse(text, message, allow_unknown_field=allow_unknown_fields)
    except text_format.ParseError as error:
        cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:300]
        line = error.GetLine() or text.count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: {cause} (read as a {message_type.lower()}'s definition)"
        ) from None
    return Definition(message, str(path), line_numbers)


def _rewrite_text(
    text: str, spans: dict[FieldPath, slice], skipped_messages: Collection[FieldPath]
) -> str:
    """Empty `skipped_messages`, and quote the V1 types of forks, which protobuf would reject."""
    known_types = get_v1_type_names()
    parts: list[str] = []
    position = 0
    for path, span in spans.items():
        if span.start < position:
            continue
        if path in skipped_messages:
            replacement = f"{path[-2]} {{}}"
            stop = span.stop
        elif (
            path[-4::2] == ("layers", "type")
            and (match := _V1_TYPE_PATTERN.match(text, span.start))
            and match[1] not in known_types
        ):
            replacement = f'fork_type: "{match[1]}"'
            stop = match.end()
        else:
            continue
        parts += text[position : span.start], replacement, "\n" * text.count("\n", span.start, stop)
        position = stop
    return "".join([*parts, text[position:]])


def _scan_fields(text: str, path: PathLike) -> tuple[dict[FieldPath, int], dict[FieldPath, slice]]:
    """Each field's line, which protobuf does not report, and the span of its name and braces."""
    spans: dict[FieldPath, slice] = {}
    line_numbers: dict[FieldPath, int] = {}
    occurrences: Counter[FieldPath] = Counter()
    current_field: FieldPath = ()
    stack = [current_field]
    line = 1
    for token in _TOKEN_PATTERN.finditer(text):
        match token.lastgroup:
            case "field":
                key = (*stack[-1], token["field"])
                current_field = (*key, occurrences[key])
                line_numbers[current_field] = line
                spans[current_field] = slice(*token.span())
                occurrences[key] += 1
            case "open":
                stack.append(current_field)
                if len(stack) > MAX_NESTING_DEPTH:
                    raise ValueError(
                        f"{path}, line {line}: braces are nested more than {MAX_NESTING_DEPTH} deep"
                    )
            case "close" if len(stack) > 1:
                if (closed_field := stack.pop()) in spans:
                    spans[closed_field] = slice(spans[closed_field].start, token.end())
            case "newline":
                line += 1
    return line_numbers, spans
