"""How a missing fact reaches the report."""

from glm_doctor_quant.common.text import DoctorError


class UnknownError(DoctorError):
    """Raised by a test that lacks a fact. The check is then listed as skipped, not as passed."""
