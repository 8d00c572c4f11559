import pytest


@pytest.fixture(autouse=True)
def libraries_stay_as_they_are(monkeypatch):
    monkeypatch.setattr("glm_doctor.guard._repairs_installed", True)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # TrainingArguments writes it, for the next test to read
