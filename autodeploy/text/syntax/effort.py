"""Find the variables with which a template turns thinking on and off, or sets how much of it there is."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from autodeploy.errors import RequestError
from autodeploy.text.conversation.template import ASKED, VALUES, Template

NONE = "none"
ON = "on"  # as much as the template gives by default
LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORTS = (NONE, *LEVELS)

_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_VARIABLE = re.compile(r"""(?<![\w.'"<|/:])(?:\w*(?:think|reason)\w*)(?![\w'">])""")
_ON_WORDS = ("thinking", "enabled", "think", "on")
_OFF_WORDS = (NONE, "no_think", "disabled", "chat", "off")
_INVERTED = ("skip", "disable", "no_")

Variables = dict[str, object]


@dataclass
class Effort:
    on: Variables = field(default_factory=dict)
    off: Variables = field(default_factory=dict)
    levels: dict[str, dict[str, Variables]] = field(default_factory=dict)  # for each scale, how to set its LEVELS

    def variables(self, effort: str | None) -> Variables:
        """What comes nearest to an API's effort. None leaves the template's default."""
        if effort is None:
            return {}
        if effort == ON:
            return self.on
        if effort == NONE and self.off:
            return self.off
        wanted = 0 if effort == NONE else LEVELS.index(effort)
        variables = dict(self.on)
        for levels in self.levels.values():
            known = [level for level in reversed(LEVELS) if level in levels]
            variables |= levels[min(known, key=lambda level: abs(LEVELS.index(level) - wanted))]
        return variables

    def describe(self) -> str:
        names = dict.fromkeys([*self.on, *self.off, *self.levels])
        return ", ".join(names) or "nothing"


def learn_effort(template: Template) -> Effort:
    """A variable counts if it changes the prompt for one question. Those that only trim the history do not."""
    names = sorted(set(_VARIABLE.findall(" ".join(_CODE.findall(template.source)))))
    effort = Effort()

    def prompt(variables: Variables) -> str:
        with suppress(RequestError):
            # Some templates print the time.
            return re.sub(r"\d\d:\d\d(:\d\d)?", "", template.render([ASKED], (), variables, True))
        return ""

    scales = [name for name in names if re.search("effort|strength|level", name)]
    for name in names:
        if name in scales:
            continue
        if "budget" in name:
            if prompt({name: 0}) not in ("", prompt({})):
                effort.off[name] = 0
            continue
        inverted = name.startswith(_INVERTED)
        pairs: list[tuple[object, object]] = [(not inverted, inverted)]
        # A word that is never compared with this variable acts as its default, and would only seem to work.
        lines = "\n".join(line for line in template.source.splitlines() if name in line)
        pairs += product(_quoted(_ON_WORDS, lines), _quoted(_OFF_WORDS, lines))
        if VALUES[0] in prompt({name: VALUES[0]}):
            continue  # it is text to print
        for on, off in pairs:
            with_on = prompt({name: on})
            with_off = prompt({name: off})
            if with_on and with_off and with_on != with_off:
                effort.on[name] = on
                effort.off[name] = off
                break

    for name in scales:
        unknown = prompt(effort.on | {name: VALUES[0]})
        is_printed = VALUES[0] in unknown
        candidates = {*_quoted(LEVELS, template.source), *(("low", "medium", "high") if is_printed else ())}
        prompts = {level: prompt(effort.on | {name: level}) for level in LEVELS if level in candidates}
        levels = [level for level, text in prompts.items() if text]
        words = [] if is_printed else _quoted(_OFF_WORDS[:2], template.source)
        offs = [word for word in words if prompt({name: word}) not in ("", *prompts.values())]
        if not levels or (len({prompts[level] for level in levels} | {unknown}) == 1 and not offs):
            continue
        effort.levels[name] = {level: {name: level} for level in levels}
        if prompt(effort.on) not in prompts.values() and not offs:
            effort.levels[name].setdefault("medium", {})  # the default is a level without a name
        if offs and not effort.off:
            effort.off[name] = offs[0]
            if prompt({}) == prompt(effort.off):
                effort.on[name] = "high" if "high" in levels else levels[-1]
    return effort


def _quoted(words: tuple[str, ...], source: str) -> list[str]:
    return [word for word in words if re.search(f"""['"]{word}['"]""", source)]
