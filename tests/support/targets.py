"""Probe a target as `check` does."""

from glm_doctor.probes.target.probe import probe_targets


def probe_target(name, libraries=()):
    return probe_targets([name], libraries)[0]
