"""What is learned from a template. Every string is markup, with the template's own whitespace."""

from dataclasses import dataclass
from enum import Enum, auto

from autodeploy.text.syntax.markup import KEY, NAME, shown

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str


class Typing(Enum):
    """What the markup around a value says of its type."""

    STRING = auto()
    LITERAL = auto()  # the value is written as in JSON or Python
    UNTYPED = auto()  # only the tool's schema can tell


@dataclass(frozen=True)
class ValueForm:
    before: str  # from the key to the value
    after: str
    typing: Typing


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are written one by one: first KEY before VALUE after separator KEY before VALUE after."""

    first: str
    separator: str
    empty: str  # from the name to the end of a call that has no arguments
    forms: dict[str, ValueForm]  # by JSON type
    other_forms: tuple[ValueForm, ...] = ()  # such as CDATA, for strings that need it
    constants: tuple[str, str, str] = ("true", "false", "null")
    has_single_quotes: bool = False  # as in Python
    has_entities: bool = False  # such as &amp;
    quote: str = ""  # around a string inside a list or an object, if that is a marker
    item_key: str = ""  # if lists and objects are tags within tags, the key of a list's items


@dataclass(frozen=True)
class CallSyntax:
    """A turn's calls are: opener ARGUMENTS closer (between ARGUMENTS closer)* tail."""

    opener: str
    closer: str
    between: str | None  # None if the template prints only one call a turn
    tail: str  # to the end of the turn
    section_closer: str  # the start of the tail that belongs to the calls
    tagged: TaggedArguments | None = None  # None if the arguments are one JSON object
    is_compact: bool = False  # whether that JSON has no spaces
    after_text: str | None = None  # the opener that follows text, if the template prints both
    other_openers: tuple[str, ...] = ()
    is_printed: bool = True  # False if the template prints no call, and this is the convention

    def example(self, name: str = NAME, key: str = KEY) -> str:
        """A call with one string."""
        if self.tagged:
            form = self.tagged.forms["string"]
            arguments = f"{self.tagged.first}{KEY}{form.before}VALUE{form.after}"
        else:
            arguments = f'{{"{KEY}": "VALUE"}}'
        call = self.opener + arguments + self.closer + self.section_closer
        return call.strip().replace(NAME, name).replace(KEY, key)


@dataclass(frozen=True)
class Syntax:
    turn_start: str = ""  # the end of the header of the model's turn
    thinking: Thinking | None = None
    text_openers: tuple[str, ...] = ()  # the first is for a reply that has only text, and may be blank
    breaks: tuple[str, ...] = ()  # these end a text, and something else follows
    text_end: str = ""  # from a text to the end of the turn
    skips_with_closer: bool = False  # whether a turn without reasoning starts with its closer alone
    calls: CallSyntax | None = None
    refusal: str = ""  # why calls cannot be read

    def describe_reasoning(self) -> str:
        thinking = self.thinking
        return shown(f"{thinking.opener.strip()}...{thinking.closer.strip()}") if thinking else "none"
