"""Ollama's Modelfile. Ollama runs Go templates, so we try the model's own template, and note what it puts where."""

from __future__ import annotations

import re

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...common.text import Text
from .vocabulary import Vocabulary

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
NEXT_ROUND, END = f"{ASSISTANT}>{USER}", f"{USER}>"
RARER_CHATS = ([SYSTEM, USER], [ASSISTANT, USER], [SYSTEM, ASSISTANT, USER], [USER, ASSISTANT, SYSTEM, USER])
CONTENT = re.compile(r"Content\d+Here")
PARAMETERS = {"repetition_penalty": "repeat_penalty"}
NO_TEMPLATE = Text(
    "Its chat template could not be put into Ollama's form. Add a TEMPLATE to the Modelfile before you use Ollama.",
    "无法把它的对话模板转换为 Ollama 的格式。使用 Ollama 之前，请在 Modelfile 中补上 TEMPLATE。",
)


def modelfile(vocabulary: Vocabulary, file_name: str) -> tuple[str, list[Text]]:
    """Its text, and what the user should know."""
    lines = [f"FROM ./{file_name}"]
    template = _go_template(vocabulary) if vocabulary.template else "{{ .Prompt }}"
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    stops = (vocabulary.tokens[id] for id in vocabulary.stops)
    # A parameter has no escapes. The file's own ids stop the reply in any case.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r"<[^\"]+>", stop) and stop.isprintable()]
    sampling = {"repetition_penalty": 1.0} | vocabulary.sampling  # Ollama's own penalty is 1.1
    lines += [f"PARAMETER {PARAMETERS.get(name, name)} {value}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n", [] if template else [NO_TEMPLATE]


def _go_template(vocabulary: Vocabulary) -> str | None:
    chat = _gaps(vocabulary, [USER, ASSISTANT, USER, ASSISTANT, USER])
    if not chat:
        return None
    (_, first), (_, answer), (_, second), (_, later_answer), (_, third), (_, end) = chat
    if third not in (second, second.replace("2", "3")) or later_answer != answer:
        return None

    def printed(gap: str, round: str) -> str:
        """With the round's number, if it has one. Go's templates cannot add, but they can measure a text."""
        return "{{ len $rounds }}".join(map(_literal, gap.split(round) if third != second else [gap]))

    gaps = {step: gap for roles in reversed(RARER_CHATS) for step, gap in _gaps(vocabulary, roles)}
    gaps |= {f">{USER}": first, f"{USER}>{ASSISTANT}": answer}
    gaps.setdefault(f">{SYSTEM}", first)  # a model with no such role reads it as the start of the first question
    gaps.setdefault(f"{SYSTEM}>{USER}", "\n\n")
    steps = sorted(gaps.keys() - {NEXT_ROUND, END})
    choices = "\n{{- else ".join(f'if eq $step "{step}" }}}}{printed(gaps[step], "1")}' for step in steps)
    return "\n".join(
        [
            '{{- $last := "" }}{{ $rounds := "" }}',
            "{{- range .Messages }}",
            '{{- if eq .Role "user" }}{{ $rounds = print $rounds "." }}{{ end }}',
            '{{- $step := print $last ">" .Role }}',
            "{{- " + choices,
            "{{- else }}" + printed(second, "2"),
            "{{- end }}{{ .Content }}{{ $last = .Role }}",
            "{{- end }}",
            '{{- if ne $last "assistant" }}' + _literal(end) + "{{ end }}",
        ]
    )


def _gaps(vocabulary: Vocabulary, roles: list[str]) -> list[tuple[str, str]]:
    """Each step of a chat, such as "user>assistant", with the text between the two messages. Empty if it is refused."""
    contents = [f"Content{number}Here" for number in range(len(roles))]
    bos = vocabulary.tokens[vocabulary.special["bos"]] if "bos" in vocabulary.special else ""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", vocabulary.template)  # transformers' own tag
    try:
        text = jinja.from_string(source).render(
            messages=[{"role": role, "content": content} for role, content in zip(roles, contents)],
            add_generation_prompt=True,
            tools=None,
            bos_token=bos,
            eos_token=vocabulary.tokens[vocabulary.stops[0]],
        )
    except Exception:  # a template can fail in any way
        return []
    if CONTENT.findall(text) != contents:
        return []
    gaps = CONTENT.split(text.removeprefix(bos) if vocabulary.adds_bos else text)  # Ollama adds it again
    return [(f"{last}>{role}", gap) for last, role, gap in zip(["", *roles], [*roles, ""], gaps)]


def _literal(text: str) -> str:
    """An action that prints `text`. No quote, brace or line end in it can then mean anything to Ollama."""

    def escaped(character: str) -> str:
        if character == "\n":
            return r"\n"
        is_plain = character.isprintable() and character not in '"\\'
        return character if is_plain else "".join(rf"\x{byte:02x}" for byte in character.encode())

    return '{{ "' + "".join(map(escaped, text)) + '" }}'
