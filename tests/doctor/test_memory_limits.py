import pytest

from glm_doctor.facts.environment import Memory
from glm_doctor.probes.environment.hardware import probe_memory

V2 = {"memory.max": "9000", "memory.current": "7000", "memory.stat": "anon 3000\nactive_file 1500\ninactive_file 2500"}
V1 = {
    "memory/memory.limit_in_bytes": "9000",
    "memory/memory.usage_in_bytes": "7000",
    "memory/memory.stat": "total_active_file 1500\ntotal_inactive_file 2500",
}


@pytest.mark.parametrize(
    ("own", "files", "available"),
    [
        ("0::/", V2, 6000),
        ("0::/job/step", {"job/step/memory.max": "max", **{f"job/{name}": text for name, text in V2.items()}}, 6000),
        ("5:cpu:/\n4:memory:/docker/outside", V1, 6000),
        ("0::/", {"memory.max": "9000"}, 9000),
    ],
)
def test_a_cgroup_limits_memory(tmp_path, monkeypatch, own, files, available):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("glm_doctor.probes.environment.hardware.CGROUPS", tmp_path)
    monkeypatch.setattr("glm_doctor.probes.environment.hardware.OWN_CGROUPS", tmp_path / "own")
    assert probe_memory() == Memory(9000, available)
