"""Markup: the text that a template puts around reasoning, answers and calls.

It is kept as a string, in which lone surrogates have a meaning. Valid text holds none, so no model can write one.
A marker token stands between TOKEN_START and TOKEN_END, which tells it from the same text spelled out.
A slot stands for what differs from one call to the next.
"""

import re

TOKEN_START = "\ud800"
TOKEN_END = "\ud801"

NAME = "\ud802"  # of a tool
KEY = "\ud803"  # of an argument
ID = "\ud804"  # of a call
NUMBER = "\ud805"  # a call's place in its turn
WORD = "\ud806"  # any word
FILLER = "\ud807"  # a few words and tokens that say nothing we need
FINISH = "\ud808"  # the end of the reply

SLOTS = {NAME: "NAME", KEY: "KEY", ID: "ID", NUMBER: "N", WORD: "WORD", FILLER: "...", FINISH: ""}

TOKEN = re.compile(f"{TOKEN_START}[^{TOKEN_END}]*{TOKEN_END}")
TAG = re.compile(rf"{TOKEN.pattern}|<[^<>\n{''.join(SLOTS)}]{{1,60}}>|\[/?[A-Z_ ]{{2,30}}\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_STRONG = re.compile(rf"{TAG.pattern}|</?\w")


def atoms(markup: str) -> list[str]:
    """Tags, words and single characters. Markup is never cut inside one."""
    return _ATOM.findall(markup)


def common_prefix(first: str, *others: str) -> str:
    return "".join(_shared([atoms(each) for each in (first, *others)]))


def common_suffix(first: str, *others: str) -> str:
    return "".join(reversed(_shared([atoms(each)[::-1] for each in (first, *others)])))


def _shared(lists: list[list[str]]) -> list[str]:
    shared = []
    for column in zip(*lists, strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return shared


def without_prefix(markup: str, prefix: str) -> str:
    """Like str.removeprefix, but the whitespace around the prefix need not agree."""
    core = prefix.strip()
    if core and markup.lstrip().startswith(core):
        return markup.lstrip().removeprefix(core)
    return markup


def leading_space(markup: str) -> str:
    return markup[: len(markup) - len(markup.lstrip())]


def trailing_space(markup: str) -> str:
    return markup[len(markup.rstrip()) :]


def through_each_tag(markup: str) -> list[str]:
    """Every start of the markup that ends with a tag, and then all of it."""
    starts = [markup[: tag.end()] for tag in TAG.finditer(markup)]
    return [*starts, markup] if markup.strip() else []


def from_last_tag(markup: str) -> str:
    tags = list(TAG.finditer(markup))
    return markup[tags[-1].start() :] if tags else markup


def is_strong(markup: str) -> bool:
    """Whether it has a tag. Mere punctuation is also found in prose and code."""
    return bool(_STRONG.search(markup))


def starts_strong(markup: str) -> bool:
    return bool(_STRONG.match(markup.lstrip()))


def unmarked(text: str) -> str:
    """With each marker token as its plain text."""
    return text.replace(TOKEN_START, "").replace(TOKEN_END, "")


def filled(markup: str) -> str:
    """As a model might write it, for a prompt."""
    return unmarked(markup).replace(ID, "a1b2c3d4e").replace(NUMBER, "0")


def shown(markup: str) -> str:
    """On one line, for people."""
    return unmarked(markup).translate(str.maketrans(SLOTS)).replace("\n", "\\n")
