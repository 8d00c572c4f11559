"""`--help` in the user's language. Commands and options are made with `command` and `option`, which take both."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from typing import Any

import click

from glm_doctor_quant.common.text import Language, Text

from ..language import default_language
from ..report.markup import broken, padded

USAGE = Text("Usage: ", "用法：")
EXAMPLES, OPTIONS, COMMANDS = Text("Examples:", "示例："), Text("Options:", "选项："), Text("Commands:", "命令：")
REQUIRED = Text("  [required]", "  [必填]")
SHOW_HELP = Text("Show this message and exit.", "显示本帮助并退出。")
NAME_WIDTH = 30


def language_of(context: click.Context) -> Language:
    return context.meta.get("glm_doctor.lang") or default_language()


class Option(click.Option):
    def __init__(self, *names: Any, words: Text, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.help = words.en  # which shell completion shows
        self.words = words


class Command(click.Command):
    """`about` is its paragraphs. The first also stands in the list of commands."""

    def __init__(self, *args: Any, about: tuple[Text, ...], examples: tuple[str, ...], **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.help = about[0].en
        self.about, self.examples = about, examples

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # a GBK console cannot show every file name
        # Look ahead, because `--help` ends the program before click comes to a `--lang` that follows it.
        if (language := self.make_parser(ctx).parse_args([*args])[0].get("lang")) in ("en", "zh"):
            ctx.meta["glm_doctor.lang"] = language
        return super().parse_args(ctx, args)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click's own layout takes a Chinese character for one column, and breaks lines only at spaces."""
        language, width = language_of(ctx), formatter.width
        lines = [f"{USAGE(language)}{ctx.command_path} {' '.join(self.collect_usage_pieces(ctx))}"]
        for paragraph in self.about:
            lines += ["", *(f"  {line}" for line in broken(paragraph(language), width - 2))]
        lines += ["", EXAMPLES(language), *(f"  {example}" for example in self.examples)]
        for heading, rows in self.tables(ctx).items():
            lines += ["", heading(language)]
            column = min(max(map(len, rows)), NAME_WIDTH) + 2
            for name, words in rows.items():
                label = name
                if len(name) > NAME_WIDTH:
                    lines.append(f"  {name}")
                    label = ""
                for line in broken(words(language), width - column - 2):
                    lines.append(f"  {padded(label, column)}{line}")
                    label = ""
        formatter.write("\n".join(lines))

    def tables(self, ctx: click.Context) -> dict[Text, dict[str, Text]]:
        rows = {}
        for parameter in self.params:
            if isinstance(parameter, Option) and (record := parameter.get_help_record(ctx)):
                mark = REQUIRED if parameter.required else Text("", "")
                rows[record[0]] = Text(parameter.words.en + mark.en, parameter.words.zh + mark.zh)
        return {OPTIONS: rows | {"-h, --help": SHOW_HELP}}


def command(*about: Text, examples: tuple[str, ...], **settings: Any) -> Callable[[Callable[..., Any]], Command]:
    return click.command(cls=settings.pop("cls", Command), about=about, examples=examples, **settings)


def option(*names: str, help: Text, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, cls=Option, words=help, **settings)
