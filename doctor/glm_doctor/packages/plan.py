"""One plan for all the findings that packages can repair."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from glm_doctor_fixes.libraries import Installed, is_among

from ..facts import Facts
from ..facts.environment import DRIVER_FLOORS, Interpreter
from ..findings import Finding
from ..knowledge.releases import PLANNED, REMOVABLE, Release, by_preference, companions, releases
from ..knowledge.rules import rules_for
from ..probes.environment.packages import is_from_a_url
from ..probes.environment.requirements import requirements
from ..probes.environment.shadows import is_on_pythonpath
from ..signatures.environment.evidence import unmet_requirements
from ..signatures.environment.gpu import TORCH_BUILDS
from .goals import LEFT_TO_THE_INSTALLER, Install, avoiding, covers_the_gpu, goals, what_works_now, within
from .installer import Command, commands
from .solver import Constraint, Solver, Versions


@dataclass(frozen=True)
class PackagePlan:
    moves: Mapping[str, str | None] = field(default_factory=dict)  # None removes
    installs: tuple[Install, ...] = ()
    resolves: tuple[str, ...] = ()  # the ids of findings
    unsafe: bool = False  # it changes torch, or a build that `undo` could not fetch again

    def __bool__(self) -> bool:
        return bool(self.moves or self.installs)

    def covers(self, finding: Finding) -> bool:
        return finding.id in self.resolves and _stands(finding)

    def commands(self, python: Interpreter) -> list[Command]:
        pins = [f"{name}=={version}" for name, version in self.moves.items() if version]
        return commands(
            python,
            install=[*pins, *(new.name + new.releases for new in self.installs if not new.again)],
            reinstall=[new.name + new.releases for new in self.installs if new.again],
            remove=[name for name, version in self.moves.items() if not version],
        )


def _stands(finding: Finding) -> bool:
    return finding.severity != "info" and not finding.repair


def plan_packages(facts: Facts, findings: Sequence[Finding], unsafe: bool = False) -> PackagePlan:
    """Findings with a file repair are left to it. Even with `unsafe`, torch stays if as much can be done around it."""
    standing = [
        f for f in filter(_stands, findings) if any(goals(f, facts)) or unmet_requirements(facts.environment, f.id)
    ]
    if not standing:
        return PackagePlan()
    safe = Planner(facts, unsafe=False).plan(standing)
    if not unsafe or all(finding.id in safe.resolves for finding in standing):
        return safe
    bold = Planner(facts, unsafe=True).plan(standing)
    return bold if len(bold.resolves) > len(safe.resolves) else safe


class Planner:
    def __init__(self, facts: Facts, unsafe: bool) -> None:
        self.facts = facts
        self.environment = facts.environment
        self.unsafe = unsafe
        self.rules = rules_for(self.environment)
        self.files = Installed(self.environment.python.path)
        self.installed: Versions = {**dict.fromkeys(PLANNED), **self.environment.packages}

    def plan(self, findings: Sequence[Finding]) -> PackagePlan:
        """Findings are taken on one by one, errors first, as long as all of them can still be met."""
        asks = [(finding.id, [*goals(finding, self.facts), *self._unmet_pins(finding)]) for finding in findings]
        if not (self.unsafe or self.installed["torch"]):  # the installer would fetch it as a dependency
            return PackagePlan()
        solver = Solver(self.installed, tuple(filter(self._can_move, PLANNED)), self._choices)
        constraints = [*self._must_keep()]
        installs: list[Install] = []
        failed = set()
        for id, wanted in asks:
            added = [goal for goal in wanted if isinstance(goal, Constraint)]
            plain = [goal for goal in wanted if isinstance(goal, Install)]
            if all(self._can_change(goal.name) for goal in plain) and solver.is_feasible([*constraints, *added]):
                constraints += added
                installs += plain
            else:
                failed.add(id)
        for kept in (*what_works_now(self.facts), *self._other_packages_needs()):
            if kept.is_met(self.installed) and solver.is_feasible([*constraints, kept]):
                constraints.append(kept)
        broken = [rule for rule in self.rules if rule.holds(self.installed)]
        tolerable = [rule for rule in self.rules if rule.is_tolerable]
        after = solver.fewest_moves(constraints, wishes=[*map(avoiding, broken + tolerable)])
        moves = {name: after[name] for name in PLANNED if after[name] != self.installed[name]}
        needed = tuple(dict.fromkeys(install for install in installs if install.name not in moves))
        is_unsafe = not self.installed["torch"] or any(map(self._is_unsafe, (*moves, *(i.name for i in needed))))
        return PackagePlan(moves, needed, tuple(dict.fromkeys(id for id, _ in asks if id not in failed)), is_unsafe)

    def _must_keep(self) -> Iterator[Constraint]:
        """No move makes a known-bad pair, or breaks a requirement between the packages that we plan."""
        for rule in self.rules:
            if not rule.is_tolerable and not rule.holds(self.installed):
                yield avoiding(rule)
        for package in PLANNED:
            names = {name for release in self._releases[package].values() for name in release}
            for needed in sorted(names.intersection(PLANNED)):
                yield _unless_both_stay(self._pin(package, needed), self.installed)
        if self.environment.can_use_cuda:
            yield _unless_both_stay(covers_the_gpu(self.environment), self.installed)

    def _unmet_pins(self, finding: Finding) -> Iterator[Constraint]:
        for unmet in unmet_requirements(self.environment, finding.id):
            if unmet.needs in PLANNED:
                is_fixed = unmet.library not in PLANNED  # a framework, which no plan moves
                yield within(unmet.needs, unmet.releases) if is_fixed else self._pin(unmet.library, unmet.needs)

    def _pin(self, package: str, needed: str) -> Constraint:
        def is_met(versions: Versions) -> bool:
            release = self._releases[package].get(versions[package] or "", {})
            will_be_fetched = versions[needed] is None and needed in LEFT_TO_THE_INSTALLER
            return needed not in release or will_be_fetched or is_among(versions[needed], release[needed])

        return Constraint((package, needed), is_met)

    def _other_packages_needs(self) -> Iterator[Constraint]:
        for other in sorted(self.files.distributions.keys() - {*PLANNED}):
            for name, allowed in self._declared(other).items():
                if name in PLANNED and (allowed or name in REMOVABLE):
                    yield within(name, allowed)

    def _declared(self, package: str) -> Release:
        declared = requirements(self.environment.python, self.files, package)
        return {name: allowed for name, allowed in declared if name in PLANNED}

    @cached_property
    def _fetchable(self) -> dict[str, dict[str, Release]]:
        known = {package: releases(package, self.environment.python.version) for package in PLANNED}
        torch = self.installed["torch"] or ""
        torches = [*known["torch"], *([] if "+" in torch else [torch])]  # a build from elsewhere needs its own
        return {**known, **{name: companions(name, torches) for name in ("torchvision", "torchaudio")}}

    @cached_property
    def _releases(self) -> dict[str, dict[str, Release]]:
        """With the installed one as it describes itself."""
        known = {package: dict(found) for package, found in self._fetchable.items()}
        for package in PLANNED:
            if (version := self.installed[package]) and package in self.files.distributions:
                known[package][version] = self._declared(package)
        return known

    @cache  # noqa: B019 - a planner is small, and few are made
    def _ordered(self, package: str, transformers: str | None) -> list[str | None]:
        current = self.installed[package]
        ordered = by_preference(package, [*self._fetchable[package]], current, transformers)
        return [*ordered, *([None] if current and package in REMOVABLE else [])]

    def _choices(self, package: str, versions: Versions) -> list[str | None]:
        return self._ordered(package, versions["transformers"] if package != "transformers" else None)

    def _can_move(self, package: str) -> bool:
        is_optional = package in (*REMOVABLE, "torch", "torchaudio", "protobuf")
        return self._can_change(package) and bool(self.installed[package] or not is_optional)

    def _can_change(self, package: str) -> bool:
        if package == "torch" and not self._plain_torch_suits():
            return False
        return not self._is_out_of_reach(package) and (self.unsafe or not self._is_unsafe(package))

    def _is_unsafe(self, package: str) -> bool:
        version = self.installed.get(package) or self.files.version(package) or ""
        return package == "torch" or "+" in version or "dev" in version or is_from_a_url(self.files, package)

    def _is_out_of_reach(self, package: str) -> bool:
        """An installer cannot replace what PYTHONPATH puts in front of it, or what is installed twice."""
        installation = self.environment.installation
        return (
            is_on_pythonpath(self.environment.python, self.files, package)
            or any(shadow.module == package and shadow.is_copy for shadow in installation.shadows)
            or any(twice.distribution == package and twice.side_by_side for twice in installation.duplicates)
        )

    def _plain_torch_suits(self) -> bool:
        """Whether the torch that a plain `pip install` fetches keeps the GPU working."""
        torch, nvidia = self.environment.torch, self.environment.nvidia
        if torch and (torch.hip or torch.xpu):
            return False
        if not nvidia.gpus:
            return self.environment.python.platform != "win32" or not (torch and torch.cuda)
        # With no torch the installer takes the newest, and otherwise the plan takes one for CUDA 12.
        major, first, last = TORCH_BUILDS["cu126" if torch else "cu130"]
        has_driver = int((nvidia.driver or "0").split(".")[0]) >= DRIVER_FLOORS[major]
        is_covered = all(first <= (gpu.capability or (0, 0)) <= last for gpu in nvidia.gpus)
        return self.environment.python.platform == "linux" and has_driver and is_covered


def _unless_both_stay(constraint: Constraint, installed: Versions) -> Constraint:
    """What is unmet today may stay so, until a plan touches it."""
    names = constraint.packages
    return Constraint(names, lambda v: all(v[name] == installed[name] for name in names) or constraint.is_met(v))
