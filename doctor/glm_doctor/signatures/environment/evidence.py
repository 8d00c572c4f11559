"""Sightings from the table of rules, from imports that would fail, and from declared requirements."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.packages import BrokenImport, Unmet
from ...findings import Severity
from ...knowledge.rules import FEATURES, Rule, broken_rules
from ..signature import Sighting

LACKS_NAME = Text(
    "{importer} ({version}) imports {name} from {module}, which {provider} does not have",
    "{importer}（{version}）从 {module} 导入 {name}，但 {provider} 中没有它",
)
LACKS_MODULE = Text(
    "{importer} ({version}) imports {module}, which is absent", "{importer}（{version}）导入 {module}，但该模块不存在"
)
NEEDS = Text("{library} needs {needs}{releases}; found: {found}", "{library} 需要 {needs}{releases}；当前：{found}")
TOLERATED = Text(
    "{needs} is optional, and its source shows nothing that stops the import of {library}.",
    "{needs} 是可选依赖，从源码看不会妨碍导入 {library}。",
)
UNUSED = Text(
    "{library} imports {needs} whenever it is installed, and fails on this release. If you do not use it, uninstall it.",
    "只要装了 {needs}，{library} 就会导入它，而这个版本会让导入失败。如果用不到它，可以直接卸载。",
)
NOT_INSTALLED = Text("{name} is not installed for {python}", "{python} 中未安装 {name}")
NONE = Text("none", "未安装")
SKEW_IDS = {
    frozenset(("peft", "transformers")): "peft-transformers-skew",
    frozenset(("peft", "bitsandbytes")): "peft-bnb-skew",
}
RECENT_TORCH = ">=2.13"  # what this lacks was more likely removed than not yet added
IDS_BY_PROVIDER = {
    "pkg_resources": "pkg-resources-missing",
    "accelerate": "accelerate-skew",
    "huggingface_hub": "accelerate-skew",
    "torch": "torch-too-old",
    "torchao": "torchao-skew",
}


def rule_evidence(environment: Environment, rule: Rule) -> Text:
    return verbatim(f"{environment.stated(*rule.releases)}: {rule.symptom}")


def not_installed(environment: Environment, name: str) -> Text:
    return NOT_INSTALLED.format(name=name, python=environment.python.executable)


def if_used(environment: Environment, feature: str | None, severity: Severity = "error") -> Severity:
    """A pre-flight does not stop a script over something that the script never names."""
    is_spared = (
        feature in FEATURES and environment.features_used is not None and feature not in environment.features_used
    )
    return "warning" if severity == "error" and is_spared else severity


def by_rules(id: str) -> Callable[[Environment], Iterator[Sighting]]:
    """The test for an id: its imports that would fail, its unmet requirements, and its rules."""

    def test(environment: Environment) -> Iterator[Sighting]:
        for broken in broken_imports(environment, id):
            yield _import_sighting(environment, broken)
        for unmet in unmet_requirements(environment, id):
            words = NEEDS.format(
                library=environment.stated(unmet.library),
                needs=unmet.needs,
                releases=unmet.releases,
                found=unmet.found or NONE,
            )
            if unmet.is_optional and unmet.checked_at_import:
                yield Sighting("error", words, UNUSED.format(library=unmet.library, needs=unmet.needs))
            elif unmet.is_optional:
                yield Sighting("info", words, TOLERATED.format(library=unmet.library, needs=unmet.needs))
            else:
                yield Sighting("error" if unmet.checked_at_import else "warning", words)
        imports = environment.installation.imports
        for rule in broken_rules(environment, id):
            if rule.severity and not (rule.shows_in_imports and tuple(rule.releases) in imports.followed):
                yield Sighting(if_used(environment, rule.feature, rule.severity), rule_evidence(environment, rule))

    return test


def broken_imports(environment: Environment, id: str) -> list[BrokenImport]:
    """The first for each pair of libraries, leaving out those that a plainer fault explains."""
    installation = environment.installation
    first: dict[tuple[str, str], BrokenImport] = {}
    explained = {
        *(shadow.module for shadow in installation.shadows if not shadow.is_copy),
        *(damage.distribution for damage in installation.damaged if damage.essential),
        *(unmet.needs for unmet in installation.unmet if unmet.checked_at_import),
    }
    for broken in installation.imports.broken:
        if _import_id(environment, broken) == id and not explained & {broken.library, broken.provider}:
            first.setdefault((broken.library, broken.provider), broken)
    return list(first.values())


def unmet_requirements(environment: Environment, id: str) -> list[Unmet]:
    return [unmet for unmet in environment.installation.unmet if _unmet_id(unmet) == id]


def _unmet_id(unmet: Unmet) -> str:
    if unmet.found is None:
        return "library-missing"
    if unmet.needs == "torch":
        return "torchvision-mismatch" if unmet.library == "torchvision" else "torch-too-old"
    return "dependency-pin-violated"


def _import_id(environment: Environment, broken: BrokenImport) -> str:
    if broken.library == broken.provider:
        return "package-files-damaged"
    if broken.provider != "pkg_resources" and not environment.has(broken.provider):
        return "library-missing"
    if broken.provider == "torch" and environment.has("torch", RECENT_TORCH):
        return "library-skew"
    pair = frozenset((broken.library, broken.provider))
    return SKEW_IDS.get(pair) or IDS_BY_PROVIDER.get(broken.provider, "library-skew")


def _import_sighting(environment: Environment, broken: BrokenImport) -> Sighting:
    words = (LACKS_NAME if broken.name else LACKS_MODULE).format(
        importer=broken.importer,
        version=environment.packages.get(broken.library, "?"),
        module=broken.module,
        name=broken.name,
        provider=environment.stated(broken.provider),
    )
    only_trainer = broken.entry_point == "transformers.trainer"
    comes_with_transformers = ("transformers", broken.entry_point) in environment.installation.imports.followed
    feature = None if broken.entry_point == "accelerate" and comes_with_transformers else broken.entry_point
    return Sighting("warning" if only_trainer else if_used(environment, feature), words)
