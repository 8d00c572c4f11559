"""How every command speaks: its language, its format, its errors and its exit status."""

from __future__ import annotations

import errno
import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import click

from glm_doctor_quant.common.text import DoctorError, Language, Text

from ..findings import Report
from ..ignore import without_ignored
from ..report.answer import Step, answer_lines, first_steps
from ..report.charts import picture_as_data
from ..report.fit_table import fits
from ..report.groups import Group, groups
from ..report.markup import Public, code, plain, wrapped
from ..report.text import report_lines
from ..report.unread import unread_as_data
from ..signatures import SIGNATURES
from .console import allows_colour
from .help import language_of, option

JSON_FORMAT = 1
ANY_PATH = click.Path(readable=False)  # for shell completion: what is wrong with a path, we say ourselves
ESCAPED_QUOTE = Text(
    "{error}. Leave out the backslash at the end of a quoted path: Windows reads it as part of the quote",
    "{error}。请去掉带引号的路径末尾的反斜杠：Windows 会把它和引号连在一起解析",
)


def echo(text: str, err: bool = False, **options: Any) -> None:
    """A reader that has left, such as `head`, ends the printing and not the work."""
    try:
        click.echo(text, err=err, **options)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())


@dataclass(frozen=True)
class Output:
    language: Language
    format: str
    ignore: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()  # of the command

    def lines(self, lines: Iterable[str]) -> None:
        if self.format != "json" and (text := self.printable(lines)):
            echo(text, color=None if allows_colour() else False)

    def error(self, message: str) -> None:
        echo(f"glm-doctor: {self.printable([plain(message)])}", err=True)

    def printable(self, lines: Iterable[str]) -> str:
        if self.format != "markdown":
            return "\n".join(lines)
        from ..report.pasting.redact import redact
        from ..report.pasting.sentences import public_sentence
        from ..report.pasting.vocabulary import file_names

        names = file_names(self.arguments)
        return "\n".join(
            redact(line) if isinstance(line, Public) else public_sentence(redact(line), names) for line in lines
        )

    def say(self, text: Text) -> None:
        words = text(self.language)
        if self.format == "markdown":
            self.lines([Public(f"\n{code(self.printable([words]))}\n")])
        else:
            self.lines([wrapped(plain(words), 0)])

    def data(self, **fields: Any) -> None:
        if self.format == "json":
            echo(json.dumps({"format": JSON_FORMAT, **fields}, indent=2))  # ASCII, which any console passes

    def report(self, report: Report, verbose: bool = False, **extra: Any) -> int:
        """Show the report, and return the exit status that it calls for."""
        report = without_ignored(report, self.ignore)
        if self.format == "json":
            self.data(**_as_data(report, self.language) | extra)
        else:
            steps = first_steps(report, self.language)
            if report.facts or report.errors:
                self.answer(report, steps)
            self.details(report, [*groups(report, steps, self.language, verbose)], verbose)
        return 1 if report.errors else 0

    def answer(self, report: Report, steps: Sequence[Step] = ()) -> None:
        if self.format == "markdown":
            from ..report.markdown import markdown_answer

            self.lines(markdown_answer(report, steps, self.language, self.arguments))
        else:
            self.lines(wrapped(plain(line), 0) for line in answer_lines(report, steps, self.language))

    def details(self, report: Report, listed: Sequence[Group], verbose: bool = False) -> None:
        if self.format == "markdown":
            from ..report.markdown import markdown_lines

            self.lines(markdown_lines(report, listed, self.language, self.arguments))
        else:
            self.lines(report_lines(report, listed, self.language, verbose))

    def log_report(self, report: Report) -> int:
        """The same for a log's report, with how its program ended."""
        from ..logs.result import LogReport
        from ..report.log_ending import ending_as_data, ending_lines

        assert isinstance(report, LogReport)
        status = self.report(report, verbose=True, **ending_as_data(report))
        self.lines(ending_lines(report, self.language, markdown=self.format == "markdown"))
        return status


def _as_data(report: Report, language: Language) -> dict[str, Any]:
    facts = asdict(report.facts) if report.facts else None
    if facts:
        del facts["environment"]["python"]["path"], facts["live"]
        for target in facts["targets"]:
            del target["context"]
    return {
        "findings": [*map(asdict, report.findings)],
        "passed": report.passed,
        "skipped": report.skipped,
        "ignored": report.ignored,
        "fit": [*map(asdict, fits(report))],
        "pictures": [picture_as_data(picture, language) for picture in report.pictures],
        "facts": facts,
        "unread": unread_as_data(report.unread, language),
    }


def _arguments(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, (str, os.PathLike)):
            yield str(value)
        elif isinstance(value, tuple):
            yield from _arguments(value)


def output_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """`--lang` and `--format`, before or after the command's name."""

    def remember(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
        if value:
            context.meta[f"glm_doctor.{parameter.name}"] = value

    for name, choices, help in (
        (
            "--lang",
            ["en", "zh"],
            Text("Language of the output.  [default: from the locale]", "输出语言。  [默认：跟随系统设置]"),
        ),
        (
            "--format",
            ["text", "json", "markdown"],
            Text("Form of the output.  [default: text]", "输出格式。  [默认：text]"),
        ),
    ):
        function = option(
            name, type=click.Choice(choices), is_eager=True, expose_value=False, callback=remember, help=help
        )(function)
    return function


def ignore_option(function: Callable[..., Any]) -> Callable[..., Any]:
    def remember(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> None:
        context.meta["glm_doctor.ignore"] = tuple(id.strip() for value in values for id in value.split(","))

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        return [id for id in SIGNATURES if id.startswith(start)]

    help = Text(
        "Leave out the findings with these ids. See also [tool.glm-doctor] ignore in pyproject.toml.",
        "忽略这些 id 的问题。另见 pyproject.toml 中的 [tool.glm-doctor] ignore。",
    )
    return option(
        "--ignore",
        multiple=True,
        metavar="ID,...",
        expose_value=False,
        callback=remember,
        shell_complete=complete,
        help=help,
    )(function)


def _with_hint(error: Text, arguments: Iterable[str]) -> Text:
    """PowerShell completes a folder's name to `'.\\my model\\'`, which reaches us as `.\\my model"`."""
    if sys.platform == "win32" and any('"' in word and word in error.en for word in arguments):
        return ESCAPED_QUOTE.format(error=error)
    return error


def speaks(command: Callable[..., int]) -> Callable[..., Any]:
    """Pass the command an `Output`, exit with what it returns, and turn a failure into one message and status 2."""

    @output_options
    @functools.wraps(command)
    def run(**options: Any) -> None:
        context = click.get_current_context()
        meta = context.meta
        output = Output(
            language_of(context),
            meta.get("glm_doctor.format", "text"),
            meta.get("glm_doctor.ignore", ()),
            tuple(_arguments(options.values())),
        )
        try:
            sys.exit(command(output, **options))
        except DoctorError as error:
            message = _with_hint(error.text, output.arguments)(output.language)
        except OSError as error:
            message = f"{error.filename2 or error.filename}: {error.strerror}" if error.filename else str(error)
        except Exception as error:
            if output.format != "markdown" or isinstance(error, (click.Abort, click.exceptions.Exit)):
                raise
            message = f"cannot go on: {error!r}"  # which may quote the user's text
        output.error(message)
        sys.exit(2)

    return run
