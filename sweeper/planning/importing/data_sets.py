"""The data sets of another trainer's file, as entries with their columns and prompt formats."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from sweeper.core.errors import InputError
from sweeper.core.files import Json
from sweeper.data import columns as known
from sweeper.data.chats.reading import SYSTEM_COLUMNS
from sweeper.data.formats import read_rows
from sweeper.data.formats.row import is_blank
from sweeper.data.shapes import is_header
from sweeper.planning.importing.imported import AXOLOTL, FACTORY, FACTORY_V1, TRL, Imported
from sweeper.planning.importing.keys import Keys, shown
from sweeper.spec.data import DataSpec
from sweeper.spec.template import parse_template

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Stanford Alpaca's two prompts, which Axolotl's `type: alpaca` writes.
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{instruction}\n\n### Response:\n"
)
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
# Sweeper reads these unasked, where a mapping of columns reads only what it lists.
_READ_UNASKED = {*known.CONTEXTS, *SYSTEM_COLUMNS, *known.VERDICTS, "history", "tools"}
_USUAL_TURN_WORDS = {
    *("role", "from", "content", "value", "user", "human", "assistant", "gpt"),
    *("system", "tool", "observation", "function_call"),
}


@dataclass
class _Columns:
    """Of a local file. Nothing is known of any other source."""

    rows: int = 0
    filled: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, path: str) -> "_Columns":
        found = cls()
        if not Path(path).is_file():
            return found
        spec = DataSpec()
        with suppress(InputError):  # It is reported when the data is read.
            for row in read_rows(Path(path), spec, partial(is_header, spec=spec)):
                cells = row.cells.items()
                found.rows += bool(cells)
                found.filled.update(k for k, v in cells if v is not None and not is_blank(v))
        return found

    def always(self, name: str | None) -> bool:
        return bool(name and self.rows and self.filled[name] == self.rows)

    def never(self, name: str | None) -> bool:
        return not name or bool(self.rows and not self.filled[name])

    def unmapped(self, *mapped: str | None) -> list[str]:
        return [name for name in self.filled if name in _READ_UNASKED and name not in mapped]


def read_data(keys: Keys, found: Imported) -> None:
    found.data["max_length"] = keys.take("max_length")
    if size := float(keys.take("val_set_size") or keys.take("test_split_size") or 0):
        if size < 1:
            found.data["eval"] = size
        else:
            found.eval_rows = int(size)
    readers = {TRL: _trl, AXOLOTL: _axolotl, FACTORY: _factory, FACTORY_V1: _factory_v1}
    train, held_out = readers[found.tool](keys, found)
    keys.take("stage")
    _chat_template(keys, found)
    if found.is_for_pairs:  # even if the file has supervised answers too
        for entry in (*train, *held_out):
            entry["chosen"] = entry.get("chosen") or "chosen"
    train = [{key: value for key, value in entry.items() if value} for entry in train]
    held_out = [{key: value for key, value in entry.items() if value} for entry in held_out]
    if len(train) == 1 and not held_out and "weight" not in train[0]:
        # Under `data` itself, --prompt and --set can change these keys.
        found.data |= {"train": train[0].pop("path")} | train[0]
        return
    if train:
        found.data["train"] = train
    elif found.is_for_pairs:
        found.data["chosen"] = "chosen"
    if held_out:
        found.data["eval"] = held_out


def _chat_template(keys: Keys, found: Imported) -> None:
    name = keys.take("chat_template") or keys.take("template")
    file = keys.located(keys.peek("chat_template_path", ""))
    if Path(file).is_file():
        keys.take("chat_template_path")
        found.data["chat_template"] = file
    elif jinja := keys.take("chat_template_jinja") or keys.take("custom_chat_template"):
        found.data["chat_template"] = jinja if "{" in jinja else keys.located(jinja)
    elif name and "{" in name:
        found.data["chat_template"] = name
    elif name == "chatml":
        found.data["chat_template"] = _CHATML
    elif name and name != "tokenizer_default":
        found.left_out.append(
            f"the chat template {name}: the model's own is used, unless data.chat_template is set"
        )


def _name_others(found: Imported, left: Json, where: str) -> None:
    found.left_out += [
        f"{shown(key, value)}, of {where}" for key, value in left.items() if value is not None
    ]


def _hub_entry(keys: Keys, left: Json) -> Json:
    """TRL and Axolotl both pass these keys on to `datasets`."""
    path = keys.located(left.pop("path"))
    is_loader = path in ("json", "csv", "parquet", "text")
    if (is_loader or Path(path).is_dir()) and isinstance(left.get("data_files"), str | list):
        files = left.pop("data_files")
        files = files if isinstance(files, list) else [files]
        paths = [keys.located(name) if is_loader else str(Path(path, name)) for name in files]
        return {"path": paths if len(paths) > 1 else paths[0], "split": left.pop("split", None)}
    if left.get("data_files") or left.get("data_dir"):
        raise InputError(
            f"{keys.path}: sweeper cannot pick some of the files of {path}. Download them, and "
            "name them as the path."
        )
    return {"path": path, "subset": left.pop("name", None), "split": left.pop("split", None)}


def _trl(keys: Keys, found: Imported) -> tuple[list[Json], list[Json]]:
    found.trains_whole_chats = not keys.take("assistant_only_loss")
    text = keys.take("dataset_text_field", "text")
    split = keys.take("dataset_train_split")
    test_split = keys.take("dataset_test_split", "test")
    entries = []
    for listed in keys.take("datasets", []):
        left = dict(listed)
        entries.append(_hub_entry(keys, left))
        _name_others(found, left, listed["path"])
    if not entries and (name := keys.take("dataset_name")):
        path = keys.located(name)
        entries.append({"path": path, "subset": keys.take("dataset_config"), "split": split})
        is_evaluated = keys.peek("eval_strategy") not in (None, False, "no")
        if is_evaluated and not Path(path).is_file():
            found.data["eval_split"] = test_split
    for entry in entries:
        entry["text"] = None if text == "text" else text
        columns = _Columns.of(str(entry["path"])) if found.is_for_pairs else _Columns()
        if columns.always("label") and columns.never("chosen"):
            raise InputError(
                f"{keys.path}: a beta, with answers that are labelled good or bad, asks for KTO, "
                "which sweeper does not have. To train on the good ones, run init with --data."
            )
    return entries, []


def _axolotl(keys: Keys, found: Imported) -> tuple[list[Json], list[Json]]:
    train = [_axolotl_entry(keys, found, each) for each in keys.take("datasets", [])]
    held_out = [_axolotl_entry(keys, found, each) for each in keys.take("test_datasets", [])]
    return train, held_out


def _axolotl_entry(keys: Keys, found: Imported, listed: Json) -> Json:
    left = dict(listed)
    left.pop("ds_type", None)
    entry = _hub_entry(keys, left)
    kind = left.pop("type", None)
    if isinstance(kind, dict):
        entry |= _axolotl_own_format(found, dict(kind), str(entry["path"]))
    elif kind == "alpaca":
        entry["completion"] = "output"
        entry |= _format(found, str(entry["path"]), "input", _ALPACA_WITH_INPUT, _ALPACA)
    elif kind == "completion":
        entry["text"] = left.pop("field", "text")
    elif kind in ("chat_template", "chat_template.default"):
        for key in ("messages", "chosen", "rejected"):
            entry[key] = left.pop(f"field_{key}", None)
        if left.get("roles_to_train") == ["assistant"]:
            del left["roles_to_train"]
        if set(left.get("message_property_mappings", {}).values()) <= _USUAL_TURN_WORDS:
            left.pop("message_property_mappings", None)
        for key in ("message_field_role", "message_field_content"):
            if left.get(key) in _USUAL_TURN_WORDS:
                del left[key]
    elif kind:
        found.left_out.append(f"the prompt format of datasets' type: {kind}")
    _name_others(found, left, listed["path"])
    return entry


def _axolotl_own_format(found: Imported, left: Json, path: str) -> Json:
    if found.is_for_pairs:
        entry = {key: left.pop(f"field_{key}", key) for key in ("chosen", "rejected")}
        for key in ("chosen", "rejected"):
            if left.get(f"{key}_format") == f"{{{key}}}":
                del left[f"{key}_format"]
        names = {key: left.pop(f"field_{key}", key) for key in ("prompt", "system")}
        template = _renamed(left.pop("prompt_format", "{prompt}"), names)
        entry |= _format(found, path, None, template, template)
    else:
        names = {key: left.pop(f"field_{key}", key) for key in ("instruction", "input")}
        with_input = left.pop("format", None) or "{instruction} {input}"
        without = left.pop("no_input_format", None) or with_input.replace("{input}", "")
        system = _literal(left.pop("system_prompt", None) or "")
        if column := left.pop("field_system", None):
            system = "" if _Columns.of(path).never(column) else f"{{{column}}}"
        system_format = left.pop("system_format", None) or "{system}"
        start = system_format.replace("{system}", system) if system else ""
        templates = [start + _renamed(text, names) for text in (with_input, without)]
        given = names["input"] if "{input}" in with_input else None
        entry = {"completion": left.pop("field_output", "output")}
        entry |= _format(found, path, given, *templates)
    _name_others(found, left, path)
    return entry


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _renamed(template: str, columns: dict[str, str]) -> str:
    return "".join(
        _literal(text) + (f"{{{columns.get(name, name)}}}" if name else "")
        for text, name in parse_template(template)
    )


def _format(found: Imported, path: str, given: str | None, with_input: str, without: str) -> Json:
    """Axolotl picks one of two formats for each row, by whether it has an input."""
    found.data["chat"] = False
    columns = _Columns.of(path)
    if not columns.never(given) and not columns.always(given):
        found.left_out.append(f'the prompt format for the rows of {path} that have no "{given}"')
    template = without if columns.never(given) else with_input
    used = (name for _, name in parse_template(template))
    return {"prompt_template": template, "ignore": columns.unmapped(*used)}


def _factory(keys: Keys, found: Imported) -> tuple[list[Json], list[Json]]:
    folder = Path(keys.located(keys.take("dataset_dir", "data")))
    try:
        described = json.loads((folder / "dataset_info.json").read_text(encoding="utf-8"))
    except OSError:
        return [], []  # The data sets are then named as not carried over.
    most_rows = keys.take("max_samples")

    def entries(key: str) -> list[Json]:
        names: Any = keys.take(key, [])
        names = names.split(",") if isinstance(names, str) else names
        listed = []
        for name in map(str.strip, names):
            if name not in described:
                raise InputError(f"{keys.path}: {folder / 'dataset_info.json'} has no {name}.")
            left = dict(described[name])
            entry = _factory_source(left, folder) | _factory_columns(keys, found, left, folder)
            if most_rows and "[" not in (split := entry["split"] or "train"):
                entry["split"] = f"{split}[:{int(most_rows)}]"
            elif most_rows:
                left["max_samples"] = most_rows
            for taken in ("file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "ranking"):
                left.pop(taken, None)
            _name_others(found, left, name)
            listed.append(entry)
        return listed

    return entries("dataset"), entries("eval_dataset")


def _factory_source(left: Json, folder: Path) -> Json:
    path = left.get("hf_hub_url") or str(folder / left["file_name"])
    return {"path": path, "subset": left.pop("subset", None), "split": left.pop("split", None)}


def _factory_columns(keys: Keys, found: Imported, left: Json, folder: Path) -> Json:
    columns = _Columns.of(str(folder / left.get("file_name", "")))
    is_chat = left.pop("formatting", "alpaca") != "alpaca"
    if set(left.get("tags", {}).values()) <= _USUAL_TURN_WORDS:
        left.pop("tags", None)
    usual = {"prompt": "instruction", "query": "input", "response": "output"}
    mapped = dict(left.pop("columns", {"messages": "conversations"} if is_chat else usual))
    entry: Json = {"ignore": columns.unmapped(*mapped.values())}
    entry |= {key: mapped.pop(key, None) for key in ("system", "chosen", "rejected", "messages")}
    prompt = mapped.pop("prompt", None)
    query = mapped.pop("query", None)
    response = mapped.pop("response", None)
    if keys.peek("stage") == "pt":
        return {"text": prompt}
    if not is_chat:
        entry |= {"prompt": prompt, "completion": None if found.is_for_pairs else response}
    if columns.always(query):
        entry["prompt_template"] = f"{{{prompt}}}\n{{{query}}}"
    elif not columns.never(query):
        is_alpaca = (prompt, query) == ("instruction", "input")
        entry |= {"prompt": None} if is_alpaca else {"context": query}
        if columns.rows or not is_alpaca:
            place = "after" if is_alpaca else "before"
            found.left_out.append(f'the place of "{query}": here a paragraph {place} "{prompt}"')
    # Sweeper reads these two under their usual names.
    others = {k: v for k, v in mapped.items() if k != v or k not in ("history", "tools")}
    if others:
        left["columns"] = others
    return entry


def _factory_v1(keys: Keys, found: Imported) -> tuple[list[Json], list[Json]]:
    train = _factory_v1_entries(keys, found, keys.take("train_dataset") or keys.take("dataset"))
    return train, _factory_v1_entries(keys, found, keys.take("eval_dataset"))


def _factory_v1_entries(keys: Keys, found: Imported, name: str | None) -> list[Json]:
    if not name:
        return []
    path = Path(keys.located(name))
    if path.suffix != ".yaml":
        return [{"path": str(path)}]
    try:
        described = yaml.safe_load(path.read_text(encoding="utf-8"))
    except OSError:
        found.left_out.append(f"the data sets of {name}, which is not a file here")
        return []
    entries = []
    for label, listed in described.items():
        left = dict(listed)
        left.pop("source", None)
        entry = {"path": keys.located(left.pop("path"))}
        entry |= {key: left.pop(key, None) for key in ("split", "weight")}
        if left.get("converter") in ("alpaca", "sharegpt", "pair"):  # Sweeper reads these shapes.
            converter = left.pop("converter")
            if converter == "pair" and not found.is_for_pairs:
                found.is_for_pairs = True
                found.baseline |= found.if_pairs
        _name_others(found, left, label)
        entries.append(entry)
    return entries
