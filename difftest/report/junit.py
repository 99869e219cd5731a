"""`junit.xml`: a suite for each backend, and a test for each case."""

import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from difftest.ci.status import failures, unchecked_files
from difftest.report import wording
from difftest.report.speedups import worst_results
from difftest.results import INTERNAL, PASSED, CaseRecord, Result
from difftest.store import StoredRun
from difftest.store.export import replace_file

JUNIT_FILE = "junit.xml"
# XML cannot hold these, even as character references.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _outcome(result: Result | None, failure: str | None, fault: Result | None) -> tuple[str, str] | None:
    """The tag and message of a test that did not pass."""
    if fault is not None:
        return "error", str(fault.reason)
    if failure is not None:
        return "failure", failure
    if result is None:
        return "skipped", "the run ended before this case"
    if result.verdict in PASSED:
        return None
    known = f"known issue {result.known}: " if result.known else ""
    return "skipped", f"{known}{result.verdict}: {result.reason}"


def _subject(case: CaseRecord, result: Result | None) -> str:
    """A program's text, or a model's file and where it went wrong."""
    if case.file is None:
        return case.program
    parts = {"file": case.file, "mode": case.mode, **(wording.whereabouts(result) if result else {})}
    return "".join(f"{label}: {text}\n" for label, text in parts.items() if text)


def write_junit(run: StoredRun, folder: Path) -> None:
    failing, worst = failures(run), worst_results(run.results)
    unchecked = unchecked_files(run)
    faults = {(r.case, r.backend): r for r in run.results if r.kind == INTERNAL or run.cases[r.case].file in unchecked}
    root = ElementTree.Element("testsuites", name="difftest")
    for backend in run.backends:
        suite = ElementTree.SubElement(root, "testsuite", name=backend, tests=str(len(run.cases)))
        tags: Counter[str] = Counter()
        for case in run.cases.values():
            key = (case.id, backend)
            test = ElementTree.SubElement(suite, "testcase", classname=backend, name=f"{case.title} {case.id}")
            if outcome := _outcome(worst.get(key), failing.get(key), faults.get(key)):
                tag, message = outcome
                tags[tag] += 1
                element = ElementTree.SubElement(test, tag, message=message)
                element.text = None if tag == "skipped" else f"{message}\n\n{_subject(case, worst.get(key))}"
        suite.attrib |= {"failures": str(tags["failure"]), "errors": str(tags["error"])}
        suite.set("skipped", str(tags["skipped"]))
    ElementTree.indent(root)
    text = _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], ElementTree.tostring(root, encoding="unicode"))
    replace_file(folder / JUNIT_FILE, ['<?xml version="1.0" encoding="utf-8"?>\n', text, "\n"])
