"""Warm workers behind methods that raise `AssertionError`."""

import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from difftest.ci.known import label, review
from difftest.ci.known_files import load_known
from difftest.errors import UsageError
from difftest.program import MODES, ParseError, Program, case_id, parse_programs, parse_row
from difftest.program.models import Compilable
from difftest.registry import choose_backends
from difftest.report.wording import counted, known_state
from difftest.results import COMPARED, FINDINGS, INTERNAL, VERDICTS, CaseRecord, Result
from difftest.results.verdicts import BAD_MODEL
from difftest.runner.identity import model_record, record
from difftest.runner.pool import Pool
from difftest.settings import EAGER, PROFILES, Settings
from difftest.sources import Case, load, select
from difftest.sources.model_files import ModelCase, model_case
from difftest.sources.selection import in_modes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

Choice = TypeVar("Choice", bound=str)
_MOST_LISTED = 10
_LONGEST_LINE = 200


class Divergence(AssertionError):
    """A backend failed. `results` has the results that did."""

    def __init__(self, message: str, results: Sequence[Result] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class NothingCompared(AssertionError):
    """A backend gave no result to judge, or only inconclusive ones, so the check says nothing about it."""


class InconclusiveWarning(UserWarning):
    """A check passed, but a grossly wrong answer to some part of it would have too."""


class KnownIssueWarning(UserWarning):
    """A known issue kept a check from failing, or has stopped reproducing."""


class Checker:
    """Checks programs on some backends. Its workers start with the first check, and stay warm until it is closed.

    The arguments mean what the options of `difftest run` do. Each check returns its results, or raises `Divergence`,
    `NothingCompared`, or `UsageError` for bad input or a missing backend.
    """

    def __init__(
        self,
        backends: str | Sequence[str],
        *,
        device: str = "auto",
        seed: int = 0,
        dtype: str | None = None,
        values: str | Sequence[str] = PROFILES,
        full_size: bool = False,
        timeout: float = 300.0,
        options: Mapping[str, str] | None = None,
        fail_on: str | Sequence[str] = FINDINGS,
        known: str | Path | Sequence[str | Path] = (),
        bundled_known: bool = True,
        mode: str | Sequence[str] | None = None,
        setup: str | Path | Sequence[str | Path] = (),
    ) -> None:
        _choices("device", [device], ("auto", "cpu", "cuda"))
        _choices("dtype", [dtype or "f16"], ("f16", "bf16", "f32", "f64"))
        if not timeout > 0:
            raise UsageError(f"timeout takes a positive number of seconds, not {timeout!r}")
        pairs = [f"{key}={value}" for key, value in (options or {}).items()]
        self._specs = choose_backends(",".join(_listed(backends)), pairs, _listed(setup))
        self._modes = _choices("mode", "eval" if mode is None else mode, MODES)
        self._module_modes = MODES if mode is None else self._modes
        self._settings = Settings(
            device=device,
            seed=seed,
            dtype=dtype,
            values=_choices("values", values, PROFILES),
            full_size=full_size,
            timing=False,
            timeout=timeout,
        )
        self._fail_on = _choices("fail_on", fail_on, VERDICTS[1:])
        self._issues = load_known(_listed(known), bundled_known)
        self._pool: Pool | None = None
        self._mutex = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. A later check starts new ones."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.__exit__(None, None, None)

    def check_program(self, text: str) -> list[Result]:
        """Check the programs in `text`, in `.prog` notation."""
        __tracebackhide__ = True
        cases = []
        for line, program in parse_programs(text):
            if isinstance(program, ParseError):
                raise UsageError(f"line {line}: {program}")
            cases.append(_case(program, f"line {line}"))
        return self._check(cases)

    def check_row(self, op: str, args: str) -> list[Result]:
        """Check one call, given as a trace row's two columns."""
        __tracebackhide__ = True
        try:
            program = parse_row(op, args)
        except ParseError as error:
            raise UsageError(f"{op}: {error}") from None
        return self._check([Case(case_id(program), program, "the row", program.calls[0].op, args)])

    def check_traces(
        self,
        *sources: str | Path,
        op: str | Sequence[str] = (),
        model: str | Sequence[str] = (),
        case: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> list[Result]:
        """Check what `--traces` can name, or the bundled traces if there is no source."""
        __tracebackhide__ = True
        seed, ops = self._settings.seed, _listed(op)
        loaded = load([os.fspath(source) for source in sources], seed=seed, ops=ops)
        if loaded.problems:
            raise UsageError("\n".join(map(str, loaded.problems)))
        chosen = select(
            loaded.cases, ops=ops, models=_listed(model), ids=_listed(case), limit=limit, seed=seed, modes=self._modes
        )
        return self._check(chosen)

    def check_function(self, function: Callable[..., Any], *examples: "Tensor", redraw: bool = False) -> list[Result]:
        """Check the ATen calls that the function makes on these tensors.

        With `redraw`, difftest draws the floating-point examples' values, special ones included.
        """
        __tracebackhide__ = True
        from difftest.sources.tracing import trace

        program = trace(function, examples, redraw)
        return self._check([_case(program, str(program.name))])

    def check_module(self, module: "Module", *examples: Any, calls: Sequence[Any] | None = None) -> list[Result]:
        """Check a copy of the module as `difftest check` would, in both modes unless `mode` was given.

        The examples are the arguments of one call. `calls` has those of several, each a list or a dict of keywords.
        """
        __tracebackhide__ = True
        from difftest.models.pickling import pickled

        if examples and calls is not None:
            raise UsageError("give check_module either the arguments of one call, or calls=")
        with tempfile.TemporaryDirectory() as folder:
            path = pickled(module, [examples] if calls is None else calls, Path(folder))
            cases = [model_case(path, mode, path.read_bytes(), type(module).__name__) for mode in self._module_modes]
            return self._check_models(cases)

    def _check_models(self, cases: Sequence[ModelCase]) -> list[Result]:
        __tracebackhide__ = True
        return self._judge({case.id: model_record(case) for case in cases}, {case.id: case.file for case in cases})

    def _check(self, cases: Sequence[Case]) -> list[Result]:
        __tracebackhide__ = True
        if not cases:
            raise NothingCompared("there is no program to check")
        cases = in_modes(cases, self._modes)
        return self._judge({case.id: record(case) for case in cases}, {case.id: case.program for case in cases}, cases)

    def _judge(
        self, records: dict[str, CaseRecord], subjects: Mapping[str, Compilable], cases: Sequence[Case] = ()
    ) -> list[Result]:
        """`cases` are the programs among the subjects."""
        __tracebackhide__ = True
        with self._mutex:
            pool = self._started()
            results = self._run(pool, subjects, cases)
        if all(result.kind == BAD_MODEL for result in results):
            raise UsageError(f"{records[results[0].case].name}: {results[0].reason}")
        if fault := next((result for result in results if result.kind == INTERNAL), None):
            raise RuntimeError(f"{records[fault.case].title} was not checked, through a {fault.reason}")
        versions = {name: hello.versions for name, hello in pool.hellos.items()}
        label(self._issues, records, results, versions)
        for issue in review(self._issues, records, results, versions):
            warnings.warn(f"{issue.id}: {known_state(issue)}. {issue.reason}", KnownIssueWarning, stacklevel=4)
        self._conclude(records, results, list(pool.hellos))
        return results

    def _conclude(self, records: Mapping[str, CaseRecord], results: Sequence[Result], backends: Sequence[str]) -> None:
        __tracebackhide__ = True
        if failed := [result for result in results if result.verdict in self._fail_on and result.known is None]:
            raise Divergence(_describe(failed, records), failed)
        for backend in [name for name in backends if name != EAGER] or [EAGER]:
            own = [result for result in results if result.backend == backend]
            if not any(result.verdict in COMPARED or result.known for result in own):
                raise NothingCompared(f"{backend} compared nothing:\n{_describe(own, records)}")
        if loose := [result for result in results if result.verdict == "inconclusive" and result.known is None]:
            warnings.warn(_describe(loose, records).partition("\n\n")[0], InconclusiveWarning, stacklevel=5)

    def _started(self) -> Pool:
        if self._pool is None:
            self._pool = Pool(self._specs, self._settings)
            try:
                self._pool.start()
            except BaseException:
                self.close()
                raise
        return self._pool

    def _run(self, pool: Pool, subjects: Mapping[str, Compilable], cases: Sequence[Case]) -> list[Result]:
        results: list[Result] = []
        try:
            causes = pool.problems([case.program for case in cases])
            if not any(causes):
                pool.run(subjects.items(), lambda found, _: results.extend(found))
        except BaseException:
            # After Ctrl-C or a test's time limit, a worker's late answer must not be taken for the next check's.
            pool.close()
            self._pool = None
            raise
        if problems := [f"{case.origin}: {cause}" for case, cause in zip(cases, causes, strict=True) if cause]:
            raise UsageError("\n".join(problems))
        return results


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _choices(name: str, given: str | Iterable[str], allowed: Sequence[Choice]) -> tuple[Choice, ...]:
    chosen = [part.strip() for part in given.split(",")] if isinstance(given, str) else list(given)
    if not chosen or not set(chosen) <= set(allowed):
        raise UsageError(f"{name} does not take {given!r}; it takes {', '.join(allowed)}")
    return tuple(choice for choice in allowed if choice in chosen)


def _case(program: Program, origin: str) -> Case:
    return Case(case_id(program), program, origin)


def _describe(results: Sequence[Result], cases: Mapping[str, CaseRecord]) -> str:
    """Each reason once for a case and backend, then the first case's program."""
    distinct: dict[tuple[str, str], Result] = {}
    for result in results:
        distinct.setdefault((result.case, result.backend), result)
    listed = list(distinct.values())[:_MOST_LISTED]
    lines = [f"{r.verdict} on {r.backend}, {cases[r.case].title} ({r.case}): {r.reason}" for r in listed]
    if len(distinct) > len(listed):
        lines.append(f"and {counted(len(distinct) - len(listed), 'other')}")
    if cases[listed[0].case].file is not None:
        where: Mapping[str, object] = listed[0].where or {}
        return "\n".join(
            [*lines, "", *(f"{key}: {value}" for key, value in where.items() if value is not None)]
        ).strip()
    program = (listed[0].ran_as or cases[listed[0].case].program).splitlines()
    lines += ["", *(line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..." for line in program)]
    return "\n".join(lines)
