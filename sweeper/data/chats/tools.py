"""Tool definitions and calls, from each service's form into OpenAI's, which templates expect."""

from typing import Any

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.data.cells import cell
from sweeper.data.chats.values import decoded, listed, typed
from sweeper.data.formats.row import Row

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_tools(row: Row) -> list[Json]:
    name = "tools" if cell(row, "tools") else "functions"
    written = cell(row, name)
    if isinstance(config := decoded(cell(row, "toolconfig")), dict):  # Bedrock
        written = config.get("tools", written)
    tools = [typed(tool) for tool in listed(written, row.where, name)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f'{row.where}: each of "{name}" must be an object.')
    return [definition for tool in tools for definition in _definitions(tool)]


def _definitions(tool: Json) -> list[Json]:
    if "function" in tool:
        return [tool]
    functions = [tool]
    if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):  # Vertex
        functions = _with_lower_case_types(declared)
    elif isinstance(spec := tool.get("toolSpec"), dict):  # Bedrock
        named = {key: value for key, value in spec.items() if key != "inputSchema"}
        functions = [named | {"parameters": (spec.get("inputSchema") or {}).get("json", {})}]
    return [{"type": "function", "function": function} for function in functions]


def _with_lower_case_types(value: Any) -> Any:
    """Vertex writes STRING where JSON Schema has string."""
    if isinstance(value, list):
        return [_with_lower_case_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _with_lower_case_types(item) for key, item in value.items()}
    return schema | ({"type": kind.lower()} if isinstance(kind := value.get("type"), str) else {})


def read_call(written: Any, where: str) -> Json:
    function = (written.get("function") or written) if isinstance(written, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f'{where}: a tool call must be an object with "name" and "arguments".')
    arguments = typed(next(filter(None, map(function.get, _ARGUMENT_KEYS)), {}))
    # Templates write the arguments as JSON themselves, and would quote a string a second time.
    while isinstance(arguments, str) and (inner := decoded(arguments)) is not arguments:
        arguments = inner
    call = {"type": "function", "function": {"name": str(function["name"]), "arguments": arguments}}
    call_id = written.get("id") or written.get("toolUseId")
    return call | ({"id": str(call_id)} if call_id else {})
