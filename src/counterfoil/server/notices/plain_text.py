"""Making a user's or a model's words harmless in a chat message or a mail.

Escaping will not do: Discord reads markup in what Apprise sends as text, each service escapes in its own way, and all
of them link a bare domain. So whatever could be markup, a mention or a link is spelled with other characters.
"""

import regex

_LOOKALIKES = str.maketrans(
    "<>[]{}*~`|\\“”",
    "‹›()()∗∼'¦∖''",  # noqa: RUF001
)
_SPACES = regex.compile(r"[\s\p{Z}\u2800\u115f\u1160\u3164\uffa0]+")
# Persian, Indic scripts and emoji need joiners. Beside ASCII, one could only hide something from the patterns below.
_HIDDEN = regex.compile(r"(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}]|(?<=[ -~])[\u200c\u200d]+|[\u200c\u200d]+(?=[ -~])")
_RESPELLED = [
    (regex.compile(pattern, regex.IGNORECASE), spelling)
    for pattern, spelling in (
        (r"[@\uff20\ufe6b]", "(at)"),
        # A dot stays at the end of a sentence, in a number, and in the likes of "e.g.".
        (r"""(?<=www)\.|(?<=\d\.\d+\.\d+)\.(?=\d)|\.(?![\d .,;:!?'")]|[a-z](?:[. ]|$)|$)""", "(.)"),
        (r"[\u3002\uff0e\uff61\u2024\ufe52](?=\S)", r"\g<0> "),  # A domain may be spelled with these dots too.
        (r"(?<!\d):(?=\S)|:(?!\d\d(?!\d))(?=\S)", ": "),  # A scheme or an emoji's code, but not the time of day.
        (r"(?<![^\W_])_|_(?![^\W_])", "\uff3f"),  # Within a word it is no emphasis.
        # An entity, a channel, a bot's command, and the start of a mail header's encoded word.
        (r"&(?=#|\w+;)|#(?=[^\W\d])|(?<![\w/])/(?=\w)|=(?=\?)", r"\g<0> "),
    )
]


def inert(text: str, most: int) -> str:
    """Return the text as one line of at most `most` characters, in which no service finds markup or a link."""
    line = _HIDDEN.sub("\ufffd", _SPACES.sub(" ", text).strip()[: most + 1]).translate(_LOOKALIKES)
    for pattern, spelling in _RESPELLED:
        line = pattern.sub(spelling, line)
    return line if len(line) <= most else f"{line[: most - 1].rstrip(' .:_')}…"
