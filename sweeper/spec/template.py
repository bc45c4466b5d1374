"""`data.prompt_template`: text with columns in braces. A name is never evaluated."""

from string import Formatter


def parse_template(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the column that follows it, if any."""
    advice = "Write a column as {name}, and a literal brace twice."
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"is not a template: {error}. {advice}") from None
    if any(rule or cast or name == "" for _, name, rule, cast in parts) or not any(
        part[1] for part in parts
    ):
        raise ValueError(f"must name plain columns. {advice}")
    return [(text, column) for text, column, *_ in parts]


def template_columns(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name in parse_template(template) if name))
