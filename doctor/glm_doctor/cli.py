"""The `glm-doctor` command."""

from __future__ import annotations

import sys
from importlib import import_module

import click

from glm_doctor_quant.common.text import Text

from .commands import help
from .commands.output import Output, output_options
from .report.markup import plain

COMMANDS = ("check", "fix", "undo", "explain", "run", "rehearse", "verify", "merge", "quantize", "convert")


def _command(name: str) -> help.Command:
    return getattr(import_module(f".commands.{name}", __package__), name)


def unexpanded_arguments() -> list[str] | None:
    """On Windows, click expands `*`, `~` and variables, unless it is handed the arguments. Those of `run` must stay."""
    command = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    return sys.argv[1:] if command == "run" else None


class Commands(help.Command, click.Group):
    """Each command is the function of its name in the module of its name, imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in COMMANDS else None

    def tables(self, ctx: click.Context) -> dict[Text, dict[str, Text]]:
        return {help.COMMANDS: {name: _command(name).about[0] for name in COMMANDS}} | super().tables(ctx)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            output = Output("en", ctx.meta.get("glm_doctor.format", "text"))
            vars(error)["message"] = output.printable([plain(error.message)])  # it quotes the arguments
            raise


def _show_version(context: click.Context, parameter: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        click.echo(f"glm-doctor, version {version('glm-doctor')}")
        context.exit()


@help.command(
    Text(
        "Find out why a model or its fine-tuning project fails, and repair it. It is made for the GLM family.",
        "找出模型或微调项目出错的原因，并加以修复。主要面向 GLM 系列模型。",
    ),
    Text(
        "Exit status: 0 no error; 1 errors found, or left after fixing; 2 glm-doctor could not do its job.",
        "退出码：0 表示没有错误；1 表示发现错误，或修复后仍有错误；2 表示 glm-doctor 无法完成任务。",
    ),
    examples=(
        "glm-doctor check .",
        "glm-doctor fix . --apply",
        "glm-doctor run train.py",
        "glm-doctor explain train.log",
        "glm-doctor verify ./merged --against ./glm-4-9b-chat",
    ),
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@help.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help=Text("Show the version and exit.", "显示版本并退出。"),
)
@output_options
def main() -> None:
    pass
