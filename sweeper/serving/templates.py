"""A prompt format as a Jinja chat template, and as Ollama's Modelfile. Text in it stays text."""

import json
import re
from collections.abc import Sequence

from sweeper.serving.prompt_format import PromptFormat

MARK = "# Written by sweeper. Remove this line to keep your own changes."
_OLLAMA_CONTEXT = 2048  # tokens. By default it may cut a longer prompt.


def jinja(trained: PromptFormat, start: str = "") -> str:
    """`start` is the token that the tokenizer puts before a plain prompt."""

    def text(value: str) -> str:
        return f"{{{{ {json.dumps(value, ensure_ascii=False)} }}}}"

    asked = text(trained.before) + "{{ message['content'] }}" + text(trained.after)
    if not (turns := trained.turns):
        return (
            (text(start) + "{% set is_answered = messages[-1]['role'] == 'assistant' %}")
            + ("{% set message = messages[-2] if is_answered else messages[-1] %}" + asked)
            + "{% if is_answered %}{{ messages[-1]['content'] }}{{ eos_token }}{% endif %}"
        )
    return (
        "{% if messages[0]['role'] == 'system' %}"
        + (text(turns.before_system) + "{{ messages[0]['content'] }}" + text(turns.after_system))
        + ("{% else %}" + text(trained.opening) + "{% endif %}")
        + ("{% for message in messages %}{% if message['role'] == 'user' %}" + asked)
        + ("{% if loop.last %}" + text(turns.closing))
        + ("{% else %}" + text(turns.before_answer) + "{% endif %}")
        + "{% elif message['role'] == 'assistant' %}{{ message['content'] }}"
        + ("{% if not loop.last %}" + text(turns.after_answer) + "{% endif %}")
        + "{% endif %}{% endfor %}"
    )


def modelfile(
    source: str, trained: PromptFormat, stops: Sequence[str], start: str, longest: int
) -> str:
    """Ollama itself puts `start` before each prompt, so the template leaves it out."""
    lines = [MARK, f"FROM {source}", f'TEMPLATE """{_go_template(trained, start)}"""']
    if trained.system and '"' not in trained.system:  # If not, the template alone has it.
        lines.append(f'SYSTEM """{trained.system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not re.search(r'["\r\n]', stop)]
    lines.append("# The scores are of greedy answers, which these two give.")
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if longest > _OLLAMA_CONTEXT // 2:
        lines.append(f"PARAMETER num_ctx {2 * longest}")
    return "\n".join(lines) + "\n"


def _go_template(trained: PromptFormat, start: str) -> str:
    each = "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    asked = _go_text(trained.before) + "{{ .Content }}" + _go_text(trained.after)
    if not (turns := trained.turns):
        return each + "{{ if $last }}" + asked + "{{ end }}{{ end }}"
    return (
        ("{{ if .System }}" + _go_text(turns.before_system.removeprefix(start)))
        + ("{{ .System }}" + _go_text(turns.after_system))
        + ("{{ else }}" + _go_text(trained.opening.removeprefix(start)) + "{{ end }}")
        + (each + '{{ if eq .Role "user" }}' + asked)
        + ("{{ if $last }}" + _go_text(turns.closing))
        + ("{{ else }}" + _go_text(turns.before_answer) + "{{ end }}")
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + ("{{ if not $last }}" + _go_text(turns.after_answer) + "{{ end }}")
        + "{{ end }}{{ end }}"
    )


def _go_text(text: str) -> str:
    """As it is, unless Go or the Modelfile's reader would take a part of it for syntax."""
    if "{" not in text and '"' not in text and text.replace("\n", "").isprintable():
        return text
    return '{{ "' + "".join(map(_go_character, text)) + '" }}'


def _go_character(character: str) -> str:
    is_plain = character.isprintable() and character not in '"\\'
    return character if is_plain else f"\\U{ord(character):08x}"
