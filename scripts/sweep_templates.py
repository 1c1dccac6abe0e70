"""Hold the chat code against every template in the trl package, or in the given folders.

    python -m scripts.sweep_templates [--tokens] [FOLDER or FILE ...]

For each template: nine turns that it prints are read back, the grammar of a forced call must allow its own calls, and a
messy conversation must reach the prompt whole. --tokens makes a template's tags single tokens. It exits 1 if any
arguments are read wrongly.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from autodeploy.errors import RequestError
from autodeploy.text.chat import ToolChoice
from tests.text.templates import CASES, FOLDER, MESSY, MESSY_WORDS, TOOLS, Model, same_calls


def round_trips(model: Model) -> dict[str, str]:
    """The faults, by kind."""
    faults = {}
    for name, case in CASES.items():
        if turn := model.turn(*case):
            reasoning, text, calls = model.parse(turn.prompt, turn.reply)
            if calls and not same_calls(calls, turn.expected[2]):
                faults["misread"] = f"{name}: {calls}"
            elif turn.expected[2] and not calls:
                faults["calls not read"] = f"{name}: {text!r}"
            elif (reasoning, text.strip()) != turn.expected[:2]:
                faults["text not read"] = f"{name}: {reasoning!r}, {text!r}"
    return faults


def grammar_faults(model: Model) -> dict[str, str]:
    for name in ("reasoning and two calls", "no arguments", "nested values", "strings like other types"):
        turn = model.turn(*CASES[name])
        if turn is None:
            continue
        prompt = model.prompt(tools=TOOLS, variables={"enable_thinking": True})
        if prompt.text != turn.prompt:
            continue
        matcher = model.matcher(tools=TOOLS, tool_choice=ToolChoice("required"), variables={"enable_thinking": True})
        tokens = model.encode(turn.reply)
        taken = tokens[: matcher.state.try_consume_tokens(tokens)]
        if not same_calls(model.parse(turn.prompt, model.tokenizer.decode(taken))[2], turn.expected[2]):
            return {"grammar": f"{name}: stops after {model.tokenizer.decode(taken)[-60:]!r}"}
    return {}


def repair_faults(model: Model, tools: list[object]) -> dict[str, str]:
    try:
        text = model.prompt(MESSY, tools=tools).text
    except RequestError as error:
        return {"not repaired": str(error)}
    lost = [word for word in MESSY_WORDS if word not in text]
    return {"dropped": ", ".join(lost)} if lost else {}


def faults_of(model: Model) -> dict[str, str]:
    if model.turn(*CASES["strings like other types"]) is None:
        return {"prints no call": "", **repair_faults(model, [])}
    try:
        return round_trips(model) | grammar_faults(model) | repair_faults(model, TOOLS)
    except RequestError as error:
        return {"refused": str(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[FOLDER])
    parser.add_argument("--tokens", action="store_true")
    arguments = parser.parse_args()
    files = [file for path in arguments.paths for file in (sorted(path.glob("*.jinja")) if path.is_dir() else [path])]
    counts = Counter[str]()
    for file in files:
        faults = faults_of(Model(file.read_text(), arguments.tokens))
        counts.update(faults.keys() or ["right"])
        for kind, detail in faults.items():
            if detail:
                print(f"{file.stem}: {kind}: {detail[:200]}")
    print(f"{len(files)} templates:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    sys.exit(1 if counts["misread"] else 0)


if __name__ == "__main__":
    main()
