"""Name the failures in a log, root cause first."""

from __future__ import annotations

from dataclasses import dataclass, replace

from glm_doctor_quant.common.text import Language, Text, verbatim

from ..diagnose import finding, is_hidden_cause
from ..findings import Finding, Report, confirmed
from ..signatures import SIGNATURES
from ..signatures.signature import Clue, Sighting, Signature
from .ending import Ending
from .errors import LoggedError
from .frames import own_frames, users_frame
from .programs import failed_program
from .result import FailedLine, LogReport
from .text import LogText, Occurrence, squeeze

QUOTED = 30  # letters, too many to agree by chance
YOUR_LINE = Text("In your code, it fails at {file}:{line}.", "你的代码中出错的位置是 {file}:{line}。")


@dataclass(frozen=True)
class ClueMatch:
    signature: Signature
    clue: Clue
    occurrence: Occurrence
    is_fatal: bool  # the clue is an error's, and the log does not give it as a warning
    is_past: bool  # the program outlived it

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        """Of chained exceptions the first is the root. Then come those that only pass it on, then warnings."""
        occurrence = self.occurrence
        return not self.is_fatal, self.is_past, occurrence.in_source_listing, self.clue.wrapper, occurrence.start

    @property
    def detail(self) -> Text | None:
        detail = self.clue.detail
        if isinstance(detail, Text):
            return detail.format(**self.occurrence.values)
        return detail(self.occurrence.values) if detail else None


def explain_log(log: str, language: Language) -> LogReport:
    text = LogText(log)
    ending = Ending(text.text, text.has_ranks)
    errors = ending.errors
    has_exception = any(error.kind == "exception" for error in errors)
    by_signature = [
        matches for signature in SIGNATURES.values() if (matches := _matches(signature, text, ending, has_exception))
    ]
    by_signature.sort(key=lambda matches: matches[0].rank)
    by_signature = [matches for matches in by_signature if not _is_said_better(matches[0], by_signature)]
    findings = _causes_first([_finding(matches, ending, language) for matches in by_signature])
    causes = {found.id for found in findings if found.severity == "error"}
    unexplained = errors[0] if errors and not causes else None
    apart = {matches[0].signature.id for matches in by_signature if _stands_by(matches, unexplained)} - causes
    return LogReport(
        [found for found in findings if found.id not in apart],
        unexplained=unexplained.words if unexplained else None,
        bystanders=[found for found in findings if found.id in apart],
        failure=[_failed_line(error, text) for error in errors],
        survived=_failed_line(ending.survived, text) if ending.survived else None,
        last_line=ending.last_line,
    )


def confirm(from_log: LogReport, from_facts: Report) -> LogReport:
    """Let the facts choose: what they predict too goes first, below any cause of it that only they show."""
    predicted = {found.id: found for found in reversed(from_facts.findings) if found.severity != "info"}
    findings = [
        confirmed(predicted[found.id], found.severity, found.evidence) if found.id in predicted else found
        for found in from_log.findings
    ]
    findings.sort(key=lambda found: (found.severity != "error", found.id not in predicted))
    suspects = {found.id for found in findings}
    likely = {id for symptom in from_log.symptoms for _, id in symptom.causes} - suspects
    findings += [found for found in predicted.values() if is_hidden_cause(found, suspects) or found.id in likely]
    return replace(from_log, findings=_causes_first(findings))


def _failed_line(error: LoggedError, text: LogText) -> FailedLine:
    return FailedLine(error.words, users_frame(error.frames), failed_program(text.text, error))


def _matches(signature: Signature, text: LogText, ending: Ending, has_exception: bool) -> list[ClueMatch]:
    """For each clue its first occurrence that is fatal, or else its last."""
    matches = []
    for clue in signature.log:
        match = None
        for found in text.find(clue):
            if found.in_source_listing and has_exception:
                continue
            is_past = clue.fatal and ending.got_past(found.start)
            is_fatal = clue.fatal and not is_past and not ending.is_warning(found.start)
            match = ClueMatch(signature, clue, found, is_fatal, is_past)
            if is_fatal or not clue.fatal:
                break
        if match:
            matches.append(match)
    return sorted(matches, key=lambda match: match.rank)


def _stands_by(matches: list[ClueMatch], unexplained: LoggedError | None) -> bool:
    """An error that the program got past is no finding, and a warning must not pass for an unknown error's cause."""
    if matches[0].is_past:
        return True
    if unexplained is None:
        return False
    # A warning that quotes the exception has caught it, and logs its traceback.
    message = squeeze(unexplained.words.partition(":")[2])[:QUOTED]
    is_quoted = len(message) == QUOTED and any(message in squeeze(match.occurrence.quote) for match in matches)
    return matches[0].occurrence.start < unexplained.start and not is_quoted


def _is_said_better(match: ClueMatch, by_signature: list[list[ClueMatch]]) -> bool:
    """Whether another signature has a closer reading of the very same words."""
    quote = match.occurrence.quote
    return any(
        match.signature.id in other.signature.leads_to or (match.clue.wrapper and other.rank < match.rank)
        for other, *_ in by_signature
        if other is not match
        and other.clue.fatal
        and other.is_past == match.is_past
        and (quote in other.occurrence.quote or other.occurrence.quote in quote)
    )


def _finding(matches: list[ClueMatch], ending: Ending, language: Language) -> Finding:
    best = matches[0]
    detail = next(filter(None, (match.detail for match in matches if match.is_past == best.is_past)), None)
    sighting = Sighting("error" if best.is_fatal else "warning", verbatim(best.occurrence.quote), detail)
    sightings = [sighting]
    own = own_frames(ending.frames_of(best.occurrence.start))
    if best.is_fatal and own and own[-1].line:
        sightings.insert(0, replace(sighting, advice=YOUR_LINE.format(file=own[-1].file, line=own[-1].line)))
    return finding(best.signature, sightings, language, "suspected")


def _causes_first(findings: list[Finding]) -> list[Finding]:
    """Move each finding above the first that it leads to. The cause of an error is an error."""
    ordered = list(findings)
    for cause in findings:
        place = ordered.index(cause)
        effects = (index for index, other in enumerate(ordered[:place]) if other.id in SIGNATURES[cause.id].leads_to)
        if (effect := next(effects, None)) is not None:
            ordered.insert(effect, replace(ordered.pop(place), severity=ordered[effect].severity))
    return ordered
