"""Parsing rows, and merging those that are the same program."""

from collections.abc import Iterable

from difftest.program import ParseError, Program, case_id, format_row, parse_row
from difftest.program.literals import checked_name
from difftest.sources.cases import Case, Problem, Traces
from difftest.sources.content import plain_punctuation
from difftest.sources.entries import Chain, Entry, Remark, Row, Unreadable
from difftest.sources.known import with_namespace
from difftest.sources.values import ValueFile


class Collector:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._remarks: list[str] = []
        self._by_id: dict[str, Case] = {}
        self._by_text: dict[tuple[str, str, str], Case] = {}

    def traces(self) -> Traces:
        return Traces(list(self._by_id.values()), self.problems, self._remarks)

    def add_entries(self, file: str, entries: Iterable[Entry], values: ValueFile | None = None) -> int:
        """Returns how many entries there were, good or bad."""
        found = 0
        remarks: dict[str, list[int]] = {}
        for line, entry in entries:
            if isinstance(entry, Remark):
                remarks.setdefault(entry.text, []).append(line)
                continue
            found += 1
            origin = f"{file}:{line}"
            try:
                for model in entry.models if isinstance(entry, Row | Chain) else ():
                    checked_name("model", model)
                if isinstance(entry, Row):
                    self._add_row(origin, entry, values)
                elif isinstance(entry, ParseError):
                    self.problems.append(Problem(origin, entry.cause))
                else:
                    program, models = entry if isinstance(entry, Chain) else (entry, {})
                    program = _attached(program, values)
                    self.add_case(Case(case_id(program), program, origin, models=models, count=sum(models.values())))
            except (Unreadable, ParseError) as error:
                self.problems.append(Problem(origin, str(error)))
        for text, (first, *others) in remarks.items():
            self._remarks.append(f"{file}:{first}: {text}" + (f" (and {len(others):,} more)" if others else ""))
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
        case = self._by_text.get((row.op, row.args, row.kwargs))
        if case is None:
            op = with_namespace(row.op)
            args, program = _parse(op, row.args, row.kwargs)
            program = _attached(program, values)
            case = self.add_case(Case(case_id(program), program, origin, op, args, rows=0))
            self._by_text[row.op, row.args, row.kwargs] = case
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


def _parse(op: str, args: str, kwargs: str) -> tuple[str, Program]:
    """The args as one text, and the program."""
    try:
        program = parse_row(op, args, kwargs)
    except ParseError:
        if args.isascii() and kwargs.isascii():
            raise
        args = plain_punctuation(args)
        program = parse_row(op, args, plain_punctuation(kwargs))
    whole = format_row(program) if kwargs else None
    return whole[1] if whole else args, program
