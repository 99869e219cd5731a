"""From what a recorder has seen to cases."""

from collections import Counter
from dataclasses import replace

from difftest.capture.chains import program_of, wire, wire_row
from difftest.capture.choosing import varied_first
from difftest.capture.recorder import Recorder, reason
from difftest.capture.validity import with_values
from difftest.inputs import validate
from difftest.program import case_id, format_program, format_row, parse_program, parse_row
from difftest.sources import Case


def rows(recorder: Recorder, model: str) -> tuple[list[Case], Counter[tuple[str, str]]]:
    """The rows, and the calls that are in none, by operator and reason."""
    cases, lost = [], recorder.lost.copy()
    for seen in recorder.rows.values():
        (event,) = seen.events
        try:
            program = with_values(event.row, seen.events, wire_row(event))
            op, args = format_row(program) or ("", "")
            validate(parse_row(op, args))  # a row that `run` refuses would make the whole folder an error
        except Exception as error:  # one row must not cost the others
            lost[event.row.calls[0].op, reason(error)] += seen.count
        else:
            cases.append(Case(case_id(program), program, model, op, args, {model: seen.count}, count=seen.count))
    return cases, lost


def chains(recorder: Recorder, model: str, stem: str, limit: int) -> list[Case]:
    """The most varied chains that can be replayed. The calls of any other chain are still in the rows."""
    candidates = [(seen, wiring) for seen in recorder.chains.values() if (wiring := wire(seen.events))]
    programs = [program_of(seen.events, wiring) for seen, wiring in candidates]
    cases: dict[str, Case] = {}
    for index in varied_first(programs):
        if len(cases) == limit:
            break
        seen, wiring = candidates[index]
        try:
            program = with_values(programs[index], seen.events, wiring)
            validate(parse_program(format_program(program)))
        except Exception:  # as for rows, whose reasons are reported
            continue
        key = case_id(program)
        program = replace(program, name=f"{stem}-{program.calls[-1].op.split('.')[1].strip('_')}-{key[:6]}")
        cases.setdefault(key, Case(key, program, model, models={model: seen.count}, count=seen.count))
    return list(cases.values())
