"""Parsing rows, and merging those that are the same program."""

from collections.abc import Iterable

from difftest.program import ParseError, Program, case_id, parse_row
from difftest.sources.cases import Case, Problem, Traces
from difftest.sources.content import plain_punctuation
from difftest.sources.entries import Chain, Entry, Row, Unreadable
from difftest.sources.values import ValueFile


class Collector:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._by_id: dict[str, Case] = {}
        self._by_text: dict[tuple[str, str], Case] = {}

    def traces(self) -> Traces:
        return Traces(list(self._by_id.values()), self.problems)

    def add_entries(self, file: str, entries: Iterable[Entry], values: ValueFile | None = None) -> int:
        """Returns how many entries there were, good or bad."""
        found = 0
        for line, entry in entries:
            found += 1
            origin = f"{file}:{line}"
            try:
                if isinstance(entry, Row):
                    self._add_row(origin, entry, values)
                elif isinstance(entry, ParseError):
                    self.problems.append(Problem(origin, entry.cause))
                else:
                    program, models = entry if isinstance(entry, Chain) else (entry, {})
                    program = _attached(program, values)
                    self.add_case(Case(case_id(program), program, origin, models=models, count=sum(models.values())))
            except Unreadable as error:
                self.problems.append(Problem(origin, str(error)))
        return found

    def add_case(self, new: Case) -> Case:
        case = self._by_id.setdefault(new.id, new)
        if case is new:
            return case
        for name in (new.program.name, *new.aliases):
            if name is not None and name != case.program.name and name not in case.aliases:
                case.aliases.append(name)
        if case.op is None:
            case.op, case.args = new.op, new.args
        for model, calls in new.models.items():
            case.models[model] = case.models.get(model, 0) + calls
        case.rows += new.rows
        case.count += new.count
        # A program file says nothing on whether a model makes the call; only a recorded row does.
        case.synthetic = (case.synthetic or new.synthetic) and not case.count
        return case

    def _add_row(self, origin: str, row: Row, values: ValueFile | None) -> None:
        case = self._by_text.get((row.op, row.args))
        if case is None:
            try:
                args, program = _parse(row)
            except ParseError as error:
                self.problems.append(Problem(origin, error.cause))
                return
            program = _attached(program, values)
            case = self.add_case(Case(case_id(program), program, origin, row.op, args, rows=0))
            self._by_text[row.op, row.args] = case
        case.rows += 1
        if row.calls:
            case.count += row.calls * max(len(row.models), 1)
            for model in row.models:
                case.models[model] = case.models.get(model, 0) + row.calls
        case.synthetic = not case.count


def _attached(program: Program, values: ValueFile | None) -> Program:
    if all(spec.data is None for _, spec in program.inputs):
        return program
    if values is None:
        raise Unreadable("it has stored values, which are found only beside a trace file: give the file's path")
    return values.attach(program)


def _parse(row: Row) -> tuple[str, Program]:
    try:
        return row.args, parse_row(row.op, row.args)
    except ParseError:
        if row.args.isascii():
            raise
    args = plain_punctuation(row.args)
    return args, parse_row(row.op, args)
