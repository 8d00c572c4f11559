"""Failures, repairs and helpers are joined by names in strings. These tests hold each name against what exists."""

import ast
import difflib
import inspect
import pkgutil
import re
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest

import glm_doctor
import glm_doctor_fixes
import glm_doctor_quant
from glm_doctor import signatures
from glm_doctor.facts.environment import is_among
from glm_doctor.report.pages import page_lines
from glm_doctor.signatures import SIGNATURES
from glm_doctor.signatures.model.files import REFRESH
from glm_doctor_fixes import repairs
from glm_doctor_fixes.registry import SUMMARIES
from glm_doctor_fixes.repair import Repair
from glm_doctor_fixes.wiring import helper_text

HYPHENATED = re.compile(r"[a-z][a-z0-9]*(?:-[a-z0-9]+)+")
FORMS = {
    form for signature in SIGNATURES.values() if not isinstance(signature.affects, str) for form in signature.affects
}
KNOWN = {*SIGNATURES, *SUMMARIES, *FORMS, REFRESH}
# Any other hyphenated string in the source is taken for a mistyped name. Add a new word here.
OTHER_WORDS = set(
    """
    all-linear ms-swift amx-bf16 conda-meta dist-packages glm-4 glm-doctor latin-1 package-changes site-packages triton-windows
    utf-8 utf-8-sig zai-org not-testable p-tuning save-reload scikit-learn
    arguments-beside-model broken-code hub-code large-arguments no-target real-weights shell-script unknown-code
    opencv-python scikit-learn large-file more-models no-model too-large
    no-base no-library several-models weights-absent weights-damaged weights-format
    mlx-lm llama-server compressed-tensors auto-gptq llm-awq mixed-precision
    pack-quantized int-quantized float-quantized naive-quantized nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized
    chatglm-bpe command-r deepseek-r1-qwen glm-dsa gpt-2 llama-bpe llama-v3 phi-2 smaug-bpe
    """.split()  # noqa: SIM905
)
RELEASES = [*(f"4.{minor}" for minor in range(26, 58)), *(f"5.{minor}" for minor in range(40))]


@cache
def trees(*packages):
    paths = (path for package in packages for path in sorted(Path(package.__file__).parent.rglob("*.py")))
    return {path: ast.parse(path.read_bytes()) for path in paths}


def strings(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def calls(tree, *names):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names]


def mistyped_names(tree):
    """A string that is one name must be known. Inside a sentence, a word must not be almost an id."""
    for text in strings(tree):
        if HYPHENATED.fullmatch(text) and text not in KNOWN and text not in OTHER_WORDS:
            yield text
        elif " " in text:
            words = (word for word in HYPHENATED.findall(text) if word not in KNOWN)
            yield from (word for word in words if difflib.get_close_matches(word, SIGNATURES, cutoff=0.93))


def test_each_quoted_id_repair_and_form_exists():
    sources = trees(glm_doctor, glm_doctor_fixes, glm_doctor_quant)
    assert [(path.name, name) for path, tree in sources.items() for name in mistyped_names(tree)] == []


@pytest.mark.parametrize(
    ("code", "mistyped"),
    [
        ('defect("tokenizer-init-ordr", source, node)', ["tokenizer-init-ordr"]),
        ('found.id == "cuda-ooom"', ["cuda-ooom"]),
        ('defect("file-not-utf8", form="code-with-boom")', ["code-with-boom"]),
        ('Text("Then see whole-loop-autocats.")', ["whole-loop-autocats"]),
        ('Text("A well-known one: whole-loop-autocast."), "cuda-oom", "save-code"', []),
    ],
)
def test_a_mistyped_name_is_found(code, mistyped):
    assert [*mistyped_names(ast.parse(code))] == mistyped


def defined(package, kinds):
    modules = (import_module(module.name) for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))
    values = (value for module in modules for value in vars(module).values() if isinstance(value, kinds))
    return {id(value): value for value in values}.values()


def test_each_signature_is_registered_under_an_id_of_its_own():
    ids = [
        use.args[0].value
        for tree in trees(signatures).values()
        for use in calls(tree, "define", "Signature")
        if isinstance(use.args[0], ast.Constant)
    ]
    assert sorted(ids) == sorted(SIGNATURES)


def test_each_repair_is_registered_under_a_name_of_its_own():
    assert sorted(repair.name for repair in defined(repairs, Repair)) == sorted(SUMMARIES)


def test_signatures_lead_to_signatures_and_name_repairs():
    assert {id for signature in SIGNATURES.values() for id in signature.leads_to} <= SIGNATURES.keys()
    named = {name for signature in SIGNATURES.values() for name in signature.repairs}
    assert named == {name for name in SUMMARIES if not name.startswith("report-")}  # those make no changes


def test_the_finders_report_each_form_and_each_failure_of_code():
    quoted = {text for tree in trees(repairs).values() for text in strings(tree)}
    assert {id for id, signature in SIGNATURES.items() if signature.in_code or signature.affects} | FORMS <= quoted


def test_a_finder_gives_a_form_where_the_signature_needs_one():
    for tree in trees(repairs).values():
        for use in calls(tree, "defect"):
            if isinstance(use.args[0], ast.Constant):
                affects = SIGNATURES[use.args[0].value].affects
                forms = [keyword.value for keyword in use.keywords if keyword.arg == "form"]
                assert bool(forms) == (not isinstance(affects, str)), ast.unparse(use)
                assert all(form.value in affects for form in forms if isinstance(form, ast.Constant)), ast.unparse(use)


def ends(releases):
    """The first and the last minor release of each stretch that a range covers."""
    covered = [is_among(f"{release}.0", releases) for release in RELEASES]
    neighbours = zip(RELEASES, [True, *covered], covered, [*covered[1:], True])
    return {release for release, before, this, after in neighbours if this and not (before and after)}


@pytest.mark.parametrize("id", [id for id, signature in SIGNATURES.items() if signature.affects])
def test_the_releases_in_a_cause_are_those_of_the_range(id):
    signature = SIGNATURES[id]
    english, chinese = ({*re.findall(r"(?<![\d.])[45]\.\d+", signature.cause(language))} for language in ("en", "zh"))
    assert english == chinese <= set().union(*map(ends, signature.ranges))
    for major in re.findall(r"transformers ([45])(?!\.\d)", signature.cause.en):
        assert any(is_among(f"{major}.30", releases) for releases in signature.ranges)


def test_a_page_shows_the_range_and_the_repair():
    page = "\n".join(page_lines(SIGNATURES["base-model-unfrozen"], "en", markdown=True))
    assert "**Affects**: Model code with this defect, on transformers `>=4.43,<4.50` or `>=5`." in page
    assert "**Repair**: `mend-p-tuning`: initialise a new P-tuning prefix" in page
    assert "`>=4.51`; any release." in "\n".join(page_lines(SIGNATURES["file-not-utf8"], "en", markdown=True))
    assert not re.search("Affects|Repair", "\n".join(page_lines(SIGNATURES["cuda-oom"], "en")))


def helper_definition(module, name):
    try:
        body = ast.parse(helper_text(module)).body
    except ValueError:  # no such module
        return None
    return next((node for node in body if getattr(node, "name", None) == name), None)


def possible_names(node, tree):
    """The strings that an expression may be. One that cannot be read off stands for itself, and so names no helper."""
    if isinstance(node, ast.Constant):
        return [node.value]
    if isinstance(node, ast.IfExp):
        return possible_names(node.body, tree) + possible_names(node.orelse, tree)
    if isinstance(node, ast.FormattedValue):
        return possible_names(node.value, tree)
    if isinstance(node, ast.JoinedStr):
        return ["".join(parts) for parts in product(*(possible_names(part, tree) for part in node.values))]
    for other in ast.walk(tree):
        if isinstance(other, ast.Assign) and ast.unparse(other.targets[0]) == ast.unparse(node):
            return possible_names(other.value, tree)
        if isinstance(other, ast.ListComp) and node in ast.walk(other.elt):
            return strings(other.generators[0].iter) or [ast.unparse(node)]
    return [ast.unparse(node)]


def accepts(function, arguments):
    """Whether the helper takes these arguments, which are source text. A `*rest` may stand for any number."""
    parameters = ast.unparse(bare(function.args))
    signature = inspect.signature(eval(f"lambda {parameters}: None"))
    texts = [getattr(node, "value", None) for node in arguments if not isinstance(node, ast.Starred)]
    keywords = {text.partition("=")[0]: None for text in texts if isinstance(text, str) and re.match(r"\w+=", text)}
    has_rest = len(texts) < len(arguments)
    try:
        (signature.bind_partial if has_rest else signature.bind)(*range(len(texts) - len(keywords)), **keywords)
    except TypeError:
        return False
    return True


def bare(arguments):
    """The parameters without annotations, and with None for each default."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(None) for default in arguments.kw_defaults]
    return arguments


def wrong_wires(tree):
    for use in calls(tree, "call"):
        for name in possible_names(use.args[0], tree):
            module, _, function = name.partition(".")
            definition = helper_definition(module, function)
            if not (definition and accepts(definition, use.args[1:])):
                yield name
    for use in calls(tree, "Wire"):
        module, name = (possible_names(node, tree)[0] for node in use.args[:2])
        if not helper_definition(module, name):
            yield f"{module}.{name}"


def test_each_wire_names_a_helper_that_takes_its_arguments():
    assert [(path.name, name) for path, tree in trees(repairs).items() for name in wrong_wires(tree)] == []


@pytest.mark.parametrize(
    ("code", "is_wrong"),
    [
        ('call("loading.call_post_init", model.name)', False),
        ('call("loading.call_post_int", model.name)', True),
        ('call("loadng.call_post_init", model.name)', True),
        ('call("loading.call_post_init")', True),
        ('call("loading.call_post_init", model.name, table.name)', True),
        ('call("loading.call_post_init", model.name, "deep=True")', True),
        ('call("loading.call_post_init" if new else "loading.absent", model.name)', True),
        ('call(f"loading.{name}", model.name)', True),
        ('helper = "loading.call_post_init"; call(helper, model.name)', False),
        ('helper = "loading.absent"; call(helper, model.name)', True),
        ('call("tokenizer.allow_assignment", tokenizer.name, *names)', False),
        ('Wire("linear", "QuantizedLinear")', False),
        ('Wire("linear", "QuantisedLinear")', True),
    ],
)
def test_a_wrong_wire_is_found(code, is_wrong):
    assert bool([*wrong_wires(ast.parse(code))]) == is_wrong
