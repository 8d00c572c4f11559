"""The fewest moves that meet a set of constraints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Optional

Versions = Mapping[str, Optional[str]]  # None: not installed
Choices = Callable[[str, Versions], Sequence[Optional[str]]]  # where a package can go, best first


@dataclass(frozen=True)
class Constraint:
    packages: tuple[str, ...]
    is_met: Callable[[Versions], bool]


@dataclass(frozen=True)
class Solver:
    installed: Versions
    movable: tuple[str, ...]  # from the one whose move disturbs most
    choices: Choices

    def is_feasible(self, constraints: Sequence[Constraint]) -> bool:
        return self._search(self.movable, constraints, may_stay=True) is not None

    def fewest_moves(self, constraints: Sequence[Constraint], wishes: Sequence[Constraint]) -> Versions:
        """For feasible constraints. Of equally many moves, those that meet most wishes, then disturb least."""
        unmet = [set(constraint.packages) for constraint in constraints if not constraint.is_met(self.installed)]
        for count in range(len(self.movable) + 1):
            groups = (group for group in combinations(self.movable, count) if all(u & {*group} for u in unmet))
            if found := [versions for group in groups if (versions := self._best(group, constraints, wishes))]:
                return min(found, key=lambda versions: self._cost(versions, wishes))
        raise AssertionError("the constraints are not feasible")

    def _best(
        self, group: Sequence[str], constraints: Sequence[Constraint], wishes: Sequence[Constraint]
    ) -> Versions | None:
        kept, best = list(constraints), self._search(group, constraints)
        if best is None:
            return None
        for wish in wishes:
            if {*wish.packages} & {*group} and (better := self._search(group, [*kept, wish])):
                kept, best = [*kept, wish], better
        return best

    def _cost(self, versions: Versions, wishes: Sequence[Constraint]) -> tuple[object, ...]:
        moved = [versions[name] != self.installed[name] for name in self.movable]
        removals = sum(self.installed[name] is not None and versions[name] is None for name in self.movable)
        newly_unmet = sum(wish.is_met(self.installed) and not wish.is_met(versions) for wish in wishes)
        return newly_unmet, removals, moved

    def _search(
        self, group: Sequence[str], constraints: Sequence[Constraint], may_stay: bool = False
    ) -> Versions | None:
        """Backtracking. After each choice, what the other packages can still be is narrowed."""
        versions = dict(self.installed)
        about = {name: [c for c in constraints if name in c.packages] for name in group}

        def narrowed(
            name: str, domain: Sequence[str | None], tests: list[Constraint], free: set[str]
        ) -> list[str | None]:
            tests = [test for test in tests if free.intersection(test.packages) == {name}]
            return [v for v in domain if all(test.is_met({**versions, name: v}) for test in tests)]

        def extend(domains: dict[str, list[str | None]]) -> bool:
            if not all(domains.values()):
                return False
            if not domains:
                return True
            # The main libraries first, as they set the others' era; but nothing waits that has one way left.
            name = next((name for name, domain in domains.items() if len(domain) == 1), next(iter(domains)))
            free = domains.keys() - {name}
            for version in (self.installed[name], *self.choices(name, versions)):
                if version in domains[name]:
                    versions[name] = version
                    rest = {
                        other: narrowed(other, domains[other], about[name], free) for other in domains if other != name
                    }
                    if extend(rest):
                        return True
            versions[name] = self.installed[name]
            return False

        if not all(c.is_met(versions) for c in constraints if not {*c.packages} & {*group}):
            return None
        domains = {}
        for name in group:
            stay = [self.installed[name]] if may_stay else []
            domains[name] = narrowed(name, [*stay, *self.choices(name, versions)], about[name], {*group})
        return versions if extend(domains) else None
