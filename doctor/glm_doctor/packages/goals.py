"""What the findings ask of the packages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Union

from glm_doctor_fixes.libraries import is_among

from ..facts import Facts
from ..facts.environment import BITSANDBYTES_ASKS_THE_SYSTEM, Environment
from ..facts.packages import BrokenImport
from ..facts.target import Target
from ..findings import Finding
from ..knowledge.libraries import LIBRARIES
from ..knowledge.releases import PLANNED, cuda_of_plain_torch, first_release_with, newest, number, releases
from ..knowledge.rules import SAFE_TORCH_LOAD, TORCH_LOAD_GATE, Rule, broken_rules
from ..signatures import SIGNATURES
from ..signatures.environment.evidence import broken_imports, unmet_requirements
from ..signatures.environment.kernels import has_binary
from ..signatures.environment.packages import DISTRIBUTIONS, absent_imports
from ..signatures.environment.skew import torchvision_is_of_another_build
from ..signatures.model.prompts import FIRST_SOUND_TIKTOKEN
from .solver import Constraint, Versions

LEFT_TO_THE_INSTALLER = ("torch", "numpy", "setuptools")  # when they are absent


@dataclass(frozen=True)
class Install:
    """Of a package that no rule speaks of, which the installer can choose by itself."""

    name: str
    releases: str = ""
    again: bool = False  # over the same release


Goal = Union[Constraint, Install]


def within(package: str, releases: str) -> Constraint:
    return Constraint((package,), lambda versions: is_among(versions[package], releases))


def outside(package: str, releases: str) -> Constraint:
    return Constraint((package,), lambda versions: not is_among(versions[package], releases))


def avoiding(rule: Rule) -> Constraint:
    return Constraint(tuple(rule.releases), lambda versions: not rule.holds(versions))


def goals(finding: Finding, facts: Facts) -> Iterator[Goal]:
    """Only names from our own tables and the installed metadata get here: none from a model, a script or a log."""
    environment, id = facts.environment, finding.id
    for rule in broken_rules(environment, id):
        if not rule.is_tolerable:
            yield avoiding(rule)
    for broken in broken_imports(environment, id):
        yield from _for_import(broken, environment)
    for unmet in unmet_requirements(environment, id):
        if unmet.needs not in PLANNED or (unmet.found is None and unmet.needs in LEFT_TO_THE_INSTALLER):
            yield Install(unmet.needs, "" if unmet.needs in PLANNED else unmet.releases)
    yield from _for_environment(id, environment)
    for target in facts.targets:
        if target.name == finding.target:
            yield from _for_target(id, target, environment)


def _for_environment(id: str, environment: Environment) -> Iterator[Goal]:
    if id in ("package-files-damaged", "package-built-for-another-python"):
        yield from (Install(d.distribution, f"=={d.version}", again=True) for d in environment.installation.damaged)
    if id == "library-missing":
        yield from (_present(name) for name in ("torch", "transformers") if not environment.has(name))
    if id == "torch-load-cve-gate":  # going back to a transformers without the gate would leave the hole open
        yield within("torch", f">={SAFE_TORCH_LOAD}")
    if id == "torchvision-mismatch" and torchvision_is_of_another_build(environment):
        yield within("torchvision", "absent")
    if id == "bnb-native-library-missing" and not environment.kernels.bitsandbytes_override:
        yield covers_the_gpu(environment)


def _present(module: str) -> Goal:
    if module in LIBRARIES and module not in LEFT_TO_THE_INSTALLER:
        return within(module, "")
    return Install(DISTRIBUTIONS[module])


def _for_import(broken: BrokenImport, environment: Environment) -> Iterator[Goal]:
    pair = broken.library, broken.provider
    if broken.library == broken.provider:
        yield Install(broken.library, f"=={environment.packages.get(broken.library)}", again=True)
    elif broken.provider in DISTRIBUTIONS and not environment.has(broken.provider):
        yield _present(broken.provider)
    elif broken.provider != "pkg_resources":
        now = [environment.packages.get(name) for name in pair]

        def is_parted(versions: Versions) -> bool:
            """No table vouches for a release that is newer than the table."""
            unknown = any((last := newest(name)) and number(versions.get(name)) > number(last) for name in pair)
            return [versions.get(name) for name in pair] != now and not unknown

        yield Constraint(pair, is_parted)


def _for_target(id: str, target: Target, environment: Environment) -> Iterator[Goal]:
    if id == "model-type-unknown" and (first := first_release_with(target.model_type or "")):
        yield within("transformers", f">={first}")
    if id == "library-missing":
        yield from (_present(name) for name in absent_imports(environment, target) if name in DISTRIBUTIONS)
    if id == "adapter-config-unknown-key":
        yield from (within("peft", requirement.removeprefix("peft")) for requirement in target.wants)
    if id == "tiktoken-too-old":
        yield Install("tiktoken", f">={FIRST_SOUND_TIKTOKEN}")
    if id == "bnb-reported-unavailable":
        yield from (_present(name) for name in ("bitsandbytes", "accelerate") if not environment.has(name))


def covers_the_gpu(environment: Environment) -> Constraint:
    """That bitsandbytes has a binary for the CUDA of the torch that it will have."""
    known = releases("bitsandbytes", environment.python.version)
    floor = ">=0.43" if environment.python.platform == "win32" else ""

    def is_met(versions: Versions) -> bool:
        version, torch = versions["bitsandbytes"], versions["torch"]
        if not version or not is_among(version, floor) or is_among(version, BITSANDBYTES_ASKS_THE_SYSTEM):
            return False
        if version == environment.packages.get("bitsandbytes"):
            binaries = environment.kernels.bitsandbytes_binaries or ()
        else:
            binaries = tuple(known.get(version, {}).get("binaries", "").split())
        cuda = environment.torch.cuda if environment.torch else None
        if torch and torch != environment.packages.get("torch"):
            cuda = cuda_of_plain_torch(torch)
        return has_binary(environment, version, binaries, cuda)

    return Constraint(("bitsandbytes", "torch"), is_met)


def what_works_now(facts: Facts) -> Iterator[Constraint]:
    """That transformers stays where the targets' models load."""
    environment = facts.environment
    for target in facts.targets:
        if environment.installation.model_types.get(target.model_type or ""):
            first = first_release_with(target.model_type or "") or environment.packages["transformers"]
            yield within("transformers", f">={first}")
        if target.weights and any(file.endswith(".bin") for file in target.weights.files):
            yield avoiding(TORCH_LOAD_GATE)
        if (target.unrecognised or target.code_elsewhere) and environment.has("transformers"):
            yield within("transformers", f"<={number(environment.packages['transformers'])}")
        affected = {SIGNATURES[defect.id].affected_releases(defect.form) for defect in target.defects}
        if environment.has("transformers"):  # else nothing works now, and the report assumes the newest
            yield from (outside("transformers", span) for span in sorted(affected - {""}))
