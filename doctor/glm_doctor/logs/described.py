"""Find the symptoms that a person describes, and none in what a program prints."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from glm_doctor_quant.common.text import Language, verbatim

from ..diagnose import finding
from ..signatures import SIGNATURES
from ..signatures.signature import Sighting
from ..signatures.symptoms import IN_SETUP, SYMPTOMS, Symptom
from .lines import is_notice
from .result import Described, LogReport
from .wordings import COMPLAINT, SETUPS, TOPICS, WORDINGS

PRINTED = re.compile(
    r"\d\d:\d\d:\d\d|\d%\||it/s|s/it|^\s*(?:File \"|Traceback |[{}│╭╰]|--?[a-z_-]+[ =])|\b(?:ERROR|CRITICAL)\b"
    r"|(?:Error|Exception|error)[:\]]|^\s*[a-z_][\w.]*_\w+(?:: | ?= ?)\S|^\s*(?:import|from \S+ import|def) "
    r"|(?i:^\W*(?:step|epoch|iter)\w*[ :=]+\d)|\[gMASK\]|^\s*[-*] \[[ xX]\]"
    r"|\"\w+\": |^\s*(?:inputs?|labels?|prompt|User|用户|问|答)[:：]"
)
# Libraries tell what may happen, and forms what should.
NOT_AN_ACCOUNT = re.compile(
    r"\b(?:may|might|will|could|would|can) (?:\w+ )?"
    r"(?:be|cause|lead|result|slow|hang|run|get|observe|experience|need)\b"
    r"|\bto (?:avoid|prevent)\b|\bwill (?:not|have)\b"
    r"|^\W*(?:if|please (?!help)\w+|note|consider|make sure|you are)\b|\brecommend|\bignored\b"
    r"|\bdeprecat|避免|防止|可能会?导致"
)
DENIED = re.compile(r"(?:\bno|\bnot|n't|\bwithout|\bnever)(?: an?y?)? $|(?:没有?|不会?|无|未)(?:出现|发生|再|是|有)?$")
VOICE = re.compile(
    r"\b(?:[Mm]y|I|[Ww]hy|[Hh]ow (?:to|do|can)|[Tt]hanks|[Aa]nyone)\b|^#{2,3} \w|\?\s*$"
    r"|如何|请问|为什么|为啥|怎么|求助|大佬|谢谢|如题|微调[后完]|训练[后完]",
    re.M,
)
SUBJECT = re.compile(
    r"model|output|respon|repl[yi]|answer|generat|infer|train|tun[ei]|lora|loss|load|gpu|memory|glm"
    r"|模型|输出|回[答复]|生成|推理|训练|微调|损失|加载|[显内]存|程序|合并|量化|导出"
)
ABOUT_AN_ERROR = re.compile(r"(?i)error|exception|fail|install|support|work with|[`=]|报错|失败|安装|抛出")
SENTENCE = re.compile(r"\w \S+ \S+ \w|[\u4e00-\u9fff]{3}.*[\u4e00-\u9fff]{3}")
SPEWED = re.compile(r"\s*([!！?G\ufffd] ?)\1{3,}\s*")  # pasted with no words around it
MOST_CHARACTERS = 20_000  # at each end
LONGEST_SENTENCE = 400
LONGEST_TITLE = 40
FEW_LINES = 3
MOST_SYMPTOMS = 2


def with_symptoms(report: LogReport, text: str, language: Language, is_typed: bool = False) -> LogReport:
    """A known error that ended the program is the better answer."""
    if report.errors and report.failure:
        return report
    kinds = _kinds(text)
    # Who types a whole sentence to `explain` is complaining, in whatever words.
    if is_typed and not (kinds or report.findings or report.failure) and SENTENCE.search(text):
        kinds = _topic(text[:LONGEST_SENTENCE])
    if report.failure or report.findings:  # the engine's own words say more than "it does not load"
        kinds.pop("not_served", None)
    symptoms = []
    for kind, sentence in [*kinds.items()][:MOST_SYMPTOMS]:
        symptom = _answer(kind, text)
        causes = [(cause.words(language), cause.id) for cause in symptom.causes]
        message, shows = symptom.message(language), symptom.shows(language)
        symptoms.append(Described(kind, message, sentence, causes, symptom.command, shows))
    return replace(report, symptoms=symptoms)


def with_likely_causes(report: LogReport, language: Language) -> LogReport:
    """Each cause that has an id as a finding, for programs. Beside an unknown error, that would be a wild guess."""
    if report.failure:
        return report
    findings = {found.id: found for found in report.findings}
    for symptom in report.symptoms:
        seen = [Sighting("warning", verbatim(symptom.words))]
        for id in filter(None, (id for _, id in symptom.causes)):
            findings.setdefault(id, finding(SIGNATURES[id], seen, language, "suspected"))
    return replace(report, findings=[*findings.values()])


def _answer(kind: str, text: str) -> Symptom:
    said = " ".join(_accounts(text))
    for setup, wordings in SETUPS.items():
        if kind in IN_SETUP[setup] and all(_says(said, wording) for wording in wordings):
            return IN_SETUP[setup][kind]
    return SYMPTOMS[kind]


def _kinds(text: str) -> dict[str, str]:
    """Each with the sentence that shows it, in the order of the text: a report's title comes first."""
    if SPEWED.fullmatch(text[:LONGEST_SENTENCE]):
        return {"garbage": text[:LONGEST_SENTENCE].strip()}
    kinds: dict[str, str] = {}
    sentences = [*_accounts(text)]
    for sentence in sentences:
        for kind, wordings in WORDINGS.items():
            if any(_says(sentence, wording) for wording in wordings):
                kinds.setdefault(kind, sentence)
    if "bad_loss" in kinds or "flat_loss" in kinds:  # "the loss is stuck at 0" is one symptom, and not three
        sentence = kinds.get("bad_loss") or kinds["flat_loss"]
        first = next(kind for kind in ("bad_loss", "flat_loss") if kind in kinds)
        kinds = {kind: said for kind, said in kinds.items() if said != sentence or kind == first}
    for sentence in sentences:
        if not kinds and _says(sentence, COMPLAINT):
            kinds = _topic(sentence)
    return kinds


def _topic(sentence: str) -> dict[str, str]:
    kinds = (kind for kind, topic in TOPICS.items() if _says(sentence, topic))
    kind = None if ABOUT_AN_ERROR.search(sentence) else next(kinds, None)
    return {kind: sentence} if kind else {}


def _says(sentence: str, wording: str) -> bool:
    words = sentence.lower().replace("’", "'")
    matches = re.finditer(wording, words, re.ASCII)  # or to `\b`, a Chinese character would be a letter
    return any(not DENIED.search(words, 0, match.start()) for match in matches)


def _accounts(text: str) -> Iterator[str]:
    """The sentences in which a person may tell what happened."""
    if len(text) > 2 * MOST_CHARACTERS:
        text = f"{text[:MOST_CHARACTERS]}\n{text[-MOST_CHARACTERS:]}"
    lines = [line for line in text.splitlines() if line.strip()]
    prose = [line for line in lines if not (PRINTED.search(line) or is_notice(line))]
    is_short = len(lines) <= FEW_LINES
    if len(prose) < len(lines) and not VOICE.search("\n".join(prose)):
        prose = [line for line in prose if line in (lines[0], lines[-1])]  # at most a caption to a log
        is_short = False
    for line in prose:
        for sentence in re.split(r"(?<=[a-z][.?]) +(?=[A-Z])|(?<=[。？])", line):
            words = sentence.lower()
            is_title = line == lines[0] and len(line) <= LONGEST_TITLE
            is_about_a_model = is_short or is_title or SUBJECT.search(words)
            if is_about_a_model and (VOICE.search(sentence) or not NOT_AN_ACCOUNT.search(words)):
                yield sentence.strip()[:LONGEST_SENTENCE]
