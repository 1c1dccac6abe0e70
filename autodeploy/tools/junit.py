"""The results of a gate, as the JUnit XML that CI services read."""

import re
from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, indent, tostring


@dataclass(frozen=True)
class Case:
    """One thing that a gate judged, or could not."""

    model: str
    name: str
    message: str
    failed: bool = False
    skipped: bool = False  # It neither passes nor fails the gate.
    seconds: float = 0.0


def has_passed(cases: list[Case]) -> bool:
    """A gate that judged nothing has failed."""
    return any(not case.skipped for case in cases) and not any(case.failed for case in cases)


def junit(gate: str, cases: list[Case]) -> str:
    """One suite for each model."""
    root = Element("testsuites", {"name": f"autodeploy {gate}", **_totals(cases)})
    for model, grouped in groupby(cases, key=lambda case: case.model):
        own = list(grouped)
        suite = SubElement(root, "testsuite", {"name": model, **_totals(own)})
        for case in own:
            test = SubElement(suite, "testcase", classname=model, name=case.name, time=f"{case.seconds:.3f}")
            if case.failed:
                SubElement(test, "failure", message=case.message).text = f"{model}, {case.name}: {case.message}"
            elif case.skipped:
                SubElement(test, "skipped", message=case.message)
            else:
                SubElement(test, "system-out").text = case.message
    indent(root)
    text = tostring(root, encoding="unicode")
    # XML cannot spell these at all, and an error may quote them from a user's data.
    text = re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _totals(cases: list[Case]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(case.failed for case in cases)),
        "errors": "0",
        "skipped": str(sum(case.skipped for case in cases)),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
