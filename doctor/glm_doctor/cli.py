"""The `glm-doctor` command."""

from __future__ import annotations

from importlib import import_module

import click

from .commands.output import Output, output_options
from .report.markup import plain

COMMANDS = ("check", "fix", "undo", "explain", "run", "rehearse", "verify", "merge", "quantize", "convert")


class Commands(click.Group):
    """Each command is the function of its name in the module of its name, imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f".commands.{cmd_name}", __package__), cmd_name) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            output = Output("en", ctx.meta.get("glm_doctor.format", "text"))
            vars(error)["message"] = output.printable([plain(error.message)])  # it quotes the arguments
            raise


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="glm-doctor")
@output_options
def main() -> None:
    """Find out why a ChatGLM, GLM-4 or Baichuan model fails, and repair it.

    \b
    glm-doctor check ./chatglm2-6b-int4
    glm-doctor fix ./chatglm2-6b-int4 --apply
    glm-doctor explain train.log
    glm-doctor run train.py
    glm-doctor merge ./chatglm2-6b ./lora --out merged --bits 4

    Exit status: 0 no error; 1 errors found, or left after fixing; 2 glm-doctor could not do its job.
    """
