"""Masks tokens and passwords in the commands and the output that clipcheck stores or shows.

A secret is known by the name that it is given under, by its place in a URL, or by its issuer's prefix. One that is
known by its name, in a command or in the environment, is then masked wherever else it stands.
"""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

MASK = "REDACTED"

_SHORTEST_UNNAMED = 8
"""A shorter value could stand anywhere by chance."""
_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|credentials?|auth|authorization|pat|apikey|sig|signature)$"
    r"|(^|_)(api|access|account|auth|licen[cs]e|private|secret|subscription|wandb|comet|openai|hub|hf)_?(key|token)$"
    r"|.(password|secret)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(pad|eos|bos|unk|mask|sep|cls|eot|eod|start|end|stop|image|special|per)_token$")
_VALUE = r"""["']*+(?P<value>(?<=["'])[^\s"'][^\n"']{0,4095}|[^\s"']{1,4096})"""
"""Quotes lie inside one another where one command holds another."""
_NAMED = [
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.+-]{{1,80}})={_VALUE})"""),
    re.compile(rf"""(?<![\w-])(?=--(?P<name>[\w.-]{{1,80}})(?:["'],)?[ \t]+{_VALUE})"""),
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]{{1,80}})["']?:[ \t]*{_VALUE})"""),
]
"""`NAME=value`, `--name value` and `name: value`. They only look ahead, since one may lie in the value of another."""
_UNNAMED = [
    re.compile(r"://(?:[^\s/:@]*:)?(?P<value>(?<=:)[^\s/@]+|[^\s/:@]{20,})@"),
    re.compile(r"(?:\b(?:Bearer|Basic)|wandb login(?: --\w+)*) (?P<value>[\w.~+/=-]{12,})"),
    re.compile(
        r"(?<![\w-])(?P<value>hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|(?:github_pat_|glpat-|wandb_v1_|sk-|xox.-)[\w-]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    ),
]
_NO_SECRET = re.compile(
    r"\$[A-Z_][A-Z0-9_]*|\$[{(].*|<.*>|<[a-z]+|--[a-z][a-z0-9_.-]*(=.*)?|-[a-z_]*|-\d"
    r"|(?i:true|false|none|null|bearer|basic)[,)]?"
)
"""A shell variable, a placeholder, the next option, or a plain word."""


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    if re.fullmatch(r"[A-Z0-9_]+_(KEY|PASS|PWD)", name):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _OF_A_TOKENIZER.search(words)


def _is_secret(name: str, value: str) -> bool:
    if not value or not _is_secret_name(name):
        return False
    is_a_token_id = name.lower().endswith("token") and value.isdecimal() and len(value) < _SHORTEST_UNNAMED
    return not is_a_token_id and not _NO_SECRET.fullmatch(value)


@functools.lru_cache(maxsize=64)  # ranks that fail alike have the same stack, case after case
def _spans(text: str) -> tuple[tuple[int, int], ...]:
    """Return where the secrets stand that the text itself gives away, in order."""
    spans = [match.span("value") for pattern in _UNNAMED for match in pattern.finditer(text)]
    for pattern in _NAMED:
        for match in pattern.finditer(text):
            is_prose = pattern is _NAMED[-1] and len(match["value"]) < _SHORTEST_UNNAMED
            if _is_secret(match["name"], match["value"]) and not is_prose:
                spans.append(match.span("value"))
    return tuple(sorted(spans))


def _option_values(words: Sequence[str]) -> list[int]:
    """Return the positions of the words that follow an option such as --token."""
    return [at for at in range(1, len(words)) if words[at - 1][:1] == "-" and _is_secret(words[at - 1], words[at])]


def _known_values(words: Sequence[str]) -> Iterable[str]:
    values = {value for name, value in os.environ.items() if _is_secret(name, value) and not value.startswith("/")}
    for command in (words, sys.argv):
        values.update(command[at] for at in _option_values(command))
        values.update(word[start:stop] for word in command for start, stop in _spans(word))
    return sorted((value for value in values if len(value) >= _SHORTEST_UNNAMED), key=len, reverse=True)


def masked(text: str, command: Sequence[str] = ()) -> str:
    """Return the text without its own secrets, nor those of a command, of this process's own, or of the environment."""
    if not text:
        return text
    kept, position = [], 0
    spans = _spans(text)
    values = {text[start:stop] for start, stop in spans if stop - start >= _SHORTEST_UNNAMED}
    for start, stop in spans:
        if start >= position:
            kept += [text[position:start], MASK]
        position = max(position, stop)
    text = "".join([*kept, text[position:]])
    for value in (*_known_values(command), *values):
        text = text.replace(value, MASK)
    return text


def masked_words(command: Sequence[str]) -> tuple[str, ...]:
    """Return the words of a command without its secrets."""
    secret = _option_values(command)
    return tuple(MASK if at in secret else masked(word, command) for at, word in enumerate(command))


def masked_command(command: Sequence[str]) -> str:
    """Return a command as a line for the shell, without its secrets."""
    return shlex.join(masked_words(command))
