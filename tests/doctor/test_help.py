"""`--help` in both languages."""

import re

import click
import pytest

from glm_doctor.cli import COMMANDS, main
from glm_doctor.commands.help import Option
from support.using import doctor

HAN = re.compile("[\u4e00-\u9fff]")


@pytest.mark.parametrize("words", [(), *((name,) for name in COMMANDS)])
def test_no_help_lacks_its_chinese(words, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command = main.get_command(None, *words) if words else main
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    assert [one.name for one in options if not isinstance(one, Option)] == [], "use `option` of commands/help.py"
    for language, has_han in (("en", False), ("zh", True)):
        shown = doctor(*words, "--help", "--lang", language).output
        for text in (*command.about, *(one.words for one in options)):
            assert bool(HAN.search(text(language))) == has_han
            assert "".join(text(language).split()) in "".join(shown.split())
        assert [line for line in shown.splitlines() if len(line.encode("gbk")) > 80 and "glm-doctor" not in line] == []


@pytest.mark.parametrize(
    ("locale", "arguments", "start"),
    [
        ("zh_CN.UTF-8", "check -h", "用法："),
        ("zh_CN.UTF-8", "merge --help --lang en", "Usage: "),
        ("C", "--lang zh fix --help", "用法："),
        ("C", "run --lang=zh --help", "用法："),
        ("C", "--help", "Usage: "),
    ],
)
def test_the_language_comes_from_the_option_or_the_locale(monkeypatch, locale, arguments, start):
    monkeypatch.setenv("LC_ALL", locale)
    done = doctor(*arguments.split())
    assert (done.exit_code, done.output[: len(start)]) == (0, start)
