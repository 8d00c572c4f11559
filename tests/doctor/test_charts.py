"""Bars and curves, in each form of a report."""

import json
import math

import pytest

from glm_doctor.commands.output import Output
from glm_doctor.findings import Bars, Curve, Report
from glm_doctor.report.charts import drawn
from glm_doctor_quant.common.text import Text

TITLE = Text("Weights", "权重")


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def lengths(**options):
    return [line.count("#") for line in drawn(Bars("x", TITLE, **options))]


def test_a_bar_is_as_long_as_its_value():
    assert lengths(values={"a": 1, "b": 4, "c": 0}) == [10, 40, 0]
    assert lengths(values={"a": 1, "b": 4}, limit=8) == [5, 20]
    assert lengths(values={"a": 1, "b": 10, "c": 1000}, is_logarithmic=True) == [10, 20, 40]
    assert lengths(values={"a": 0}, is_logarithmic=True) == [0]


def test_bars_point_at_what_is_wrong():
    values = {"fine": 1, "beyond": 9, "nan": math.nan, "named": 2}
    lines = drawn(Bars("x", TITLE, values, limit=8, marked=("named",)))
    assert [line.endswith("<--") for line in lines] == [False, True, True, True]


def test_a_falling_curve_falls_and_a_flat_one_is_flat():
    falling = drawn(Curve("x", TITLE, {step: 700 - step for step in range(701)}))
    starts = [line.index("*") for line in falling[:8]]
    assert starts == sorted(set(starts)) and falling[-1].split() == ["0", "700"]
    flat = drawn(Curve("x", TITLE, {1: 11.58, 2: 11.56, 3: 11.55}))
    assert [line.count("*") for line in flat] == [3] + [0] * 9


@pytest.mark.parametrize("values", [{1: 0.0}, {1: math.nan, 2: math.inf}, {1: -1.0, 5: -2.0}, {1: 1e30, 9: 1e-30}])
def test_odd_curves_show_each_point_and_fit_a_narrow_console(values, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    lines = drawn(Curve("x", TITLE, values))
    assert sum(line.count("*") + line.count("!") for line in lines) == len(values)
    assert all(line.isascii() and len(line) < 38 for line in lines)


def test_each_format_carries_the_pictures(capsys):
    bars = Bars("drift", TITLE, {"/home/zhangsan/x\x1b[2J": 1.0})
    report = Report([], pictures=[bars, Curve("loss", TITLE, {1: 2.0, 2: math.nan})])
    shown = {}
    for format in ("text", "markdown", "json"):
        Output("zh", format).report(report)
        shown[format] = capsys.readouterr().out
    assert all("权重" in shown[format] and "####" in shown[format] for format in ("text", "markdown"))
    assert "\x1b" not in shown["text"] and "zhangsan" not in shown["markdown"]
    assert json.loads(shown["json"])["pictures"][1] == {"id": "loss", "title": "权重", "values": {"1": 2.0, "2": "nan"}}
