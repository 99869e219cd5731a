"""`corpus.json`: what one campaign has tried, reached and kept, for the next."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from difftest.errors import UsageError
from difftest.fuzz.steering import Kept, Steering
from difftest.program import ParseError, format_program, parse_program
from difftest.store.export import replace_file

CORPUS_FILE = "corpus.json"
FORMAT_VERSION = 1


def write_corpus(steering: Steering, folder: Path) -> None:
    kept = [vars(each) | {"program": format_program(each.program)} for each in steering.kept]
    content = {"format": FORMAT_VERSION, **vars(steering), "kept": kept}
    replace_file(folder / CORPUS_FILE, [json.dumps(content, indent=1, sort_keys=True), "\n"])


def corpus_file(path: Path) -> Path:
    return path / CORPUS_FILE if path.is_dir() else path


def _counts(given: dict[str, Any]) -> Counter[str]:
    if wrong := [name for name, count in given.items() if type(count) is not int or count < 0]:
        raise ValueError(f"the count of {wrong[0]!r} is no natural number")
    return Counter(given)


def _kept(number: int, given: dict[str, Any]) -> Kept:
    if not given["firsts"]:
        raise ValueError(f"the kept program {number} has reached nothing")
    try:
        return Kept(parse_program(given["program"]), list(map(str, given["fired"])), list(map(str, given["firsts"])))
    except ParseError as error:
        raise ValueError(f"in the kept program {number}, {error}") from None


def read_corpus(path: Path) -> Steering:
    """`path` is the file, or the folder of a campaign."""
    path = corpus_file(path)
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT_VERSION:
            raise ValueError(f"it has the format {content['format']!r}, and this difftest reads {FORMAT_VERSION}")
        tried, judged, reached = (_counts(content[name]) for name in ("tried", "judged", "reached"))
        failed = {compiler: _counts(counts) & judged for compiler, counts in content["failed"].items()}
        return Steering(tried, judged, failed, reached, [_kept(n, each) for n, each in enumerate(content["kept"], 1)])
    except OSError as error:
        raise UsageError(f"cannot read the corpus {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is no corpus: {error.msg}") from None
    except KeyError as error:
        raise UsageError(f"{path}: this is no corpus: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: this is no corpus: {error}") from None
