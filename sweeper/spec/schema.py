"""The sections of space.yaml. A validator's message completes "<section>.<key> ..."."""

import codecs
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from sweeper.knobs import KNOBS
from sweeper.spec.domains import Choice, Domain
from sweeper.spec.sources import Source, parse_sources
from sweeper.spec.template import parse_template
from sweeper.trial import ModelSource
from sweeper.units import parse_duration, parse_size

_STARTED = date.today()  # One date for the whole run, even across midnight.


def _beside_space(text: str, info: ValidationInfo) -> Path:
    assert info.context is not None
    return (info.context["folder"] / Path(text).expanduser()).resolve()


def _sources(value: object, info: ValidationInfo) -> tuple[Source, ...]:
    assert info.context is not None
    return parse_sources(value, info.context["folder"])


def _sources_or_share(value: object, info: ValidationInfo) -> tuple[Source, ...] | float:
    try:
        share = float(str(value).removesuffix("%")) / (100 if str(value).endswith("%") else 1)
    except ValueError:
        return _sources(value, info)
    if not 0 < share < 1:
        raise ValueError(f"must be a file, or a share between 0 and 1 such as 0.05, not {value}")
    return share


def _prompt_template(text: str) -> str:
    if "\\n" in text and "\n" not in text:
        raise ValueError('has \\n, which is a line break only inside double quotes: "...\\n..."')
    parse_template(text)
    return text


def _chat_template(text: str, info: ValidationInfo) -> str:
    if "{{" in text or "{%" in text:
        return text
    try:
        return _beside_space(text, info).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"must be a Jinja template, or a UTF-8 file with one: {error}") from None


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # which refuses codecs that are not for text
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f"is {name!r}, which is no encoding. Try utf-16 or cp1252.") from None


def _models(value: object, info: ValidationInfo) -> tuple[ModelSource, ...]:
    sources = {}
    for name in value if isinstance(value, list) and value else [value]:
        if not isinstance(name, str | Path) or not str(name).strip():
            raise ValueError(f"must be a hub id or a folder, not {name!r}")
        name, path = str(name), _beside_space(str(name), info)
        is_path = name.startswith((".", "~", "/")) or name.count("/") > 1 or path.exists()
        if is_path:
            if not path.is_dir():
                raise ValueError(f"names {path}, which is not a folder")
            if not (path / "config.json").is_file():
                raise ValueError(f"names {path}, which has no config.json")
        sources[name] = ModelSource(name, str(path) if is_path else name)
    return tuple(sources.values())


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    is_power = isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d", value)
    return float(str(value)) if is_power else value


Count = Annotated[int, Field(gt=0, le=10_000_000), BeforeValidator(_not_a_flag)]
Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Name = Annotated[str, Field(min_length=1, max_length=200)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, written: Any) -> Any:
        if isinstance(written, dict):
            known = cls.model_fields
            return {k: v for k, v in written.items() if v is not None or k not in known}
        return written


class DataSpec(Section):
    train: Annotated[tuple[Source, ...], PlainValidator(_sources)] = ()
    eval: Annotated[tuple[Source, ...] | float, PlainValidator(_sources_or_share)] = 0.05
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    sheet: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    prompt_template: Annotated[str, AfterValidator(_prompt_template)] | None = None
    chat: bool = False
    chat_template: Annotated[str, AfterValidator(_chat_template)] | None = None
    max_length: Annotated[int, Field(ge=2, le=10_000_000), BeforeValidator(_not_a_flag)] = 512
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    # True for a study of format 1, which chose its held-out rows by their text and not their cells.
    _splits_by_text: bool = False

    @property
    def splits_by_text(self) -> bool:
        return self._splits_by_text

    @model_validator(mode="after")
    def _one_shape(self) -> "DataSpec":
        pair = self.prompt or self.completion or self.prompt_template
        shapes = {"text": self.text, "messages": self.messages, "a prompt or completion": pair}
        if len(named := [name for name, value in shapes.items() if value]) > 1:
            raise ValueError(f"has both {named[0]} and {named[1]}. Keep one of the two.")
        held = self.eval if isinstance(self.eval, tuple) else self.train
        for key, sources in (("subset", self.train), ("split", self.train), ("eval_split", held)):
            files = sources and all(isinstance(it, Path) and it.is_file() for it in sources)
            if files and getattr(self, key) != DataSpec.model_fields[key].default:
                raise ValueError(f"has {key}, which only a hub or saved data set can have.")
        return self

    def held_out(self) -> "DataSpec | None":
        """How to read the held-out rows, unless they are a share of the others."""
        if isinstance(self.eval, float) and not self.eval_split:
            return None
        sources = self.eval if isinstance(self.eval, tuple) else self.train
        return self.model_copy(update={"train": sources, "split": self.eval_split or self.split})


class DeviceSpec(Section):
    type: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(_lower)] = "auto"
    memory_limit: Size | None = None
    workers: Count | None = None
    capability: Annotated[float, Field(ge=5, lt=20)] | None = None


class Budget(Section):
    trials: Count = 24
    time: Seconds | None = None
    hang_timeout: Seconds = 600
    train_examples: Count = 256
    eval_examples: Count = 64


class Search(Section):
    sampler: Annotated[Literal["tpe", "random", "grid"], BeforeValidator(_lower)] = "tpe"
    predict_memory: bool = True
    share_training: bool = True
    stop_early: bool = True
    finalists: Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)] = 0


class Tracking(Section):
    uri: str | None = None
    experiment: Name | None = None


class Cluster(Section):
    ray: str | None = None


def _postgres_url(url: str) -> str:
    if not re.match(r"postgres(ql)?(\+\w+)?://", url):
        raise ValueError("must be a URL such as postgresql://user:password@host/database")
    return url


def dated(text: str) -> str:
    return text.replace("{date}", _STARTED.isoformat())


class Spec(Section):
    name: Name
    model: Annotated[tuple[ModelSource, ...], PlainValidator(_models)]
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_not_a_flag)] = 0
    revision: str | None = None
    trust_remote_code: bool = False
    data: DataSpec = DataSpec()
    device: DeviceSpec = DeviceSpec()
    budget: Budget = Budget()
    space: dict[str, Any] = {}  # of Domain, once loaded
    search: Search = Search()
    tracking: Tracking = Tracking()
    storage: Annotated[str, AfterValidator(_postgres_url)] | None = None
    cluster: Cluster = Cluster()

    def split_by_text(self) -> "Spec":
        """This space, holding out the rows that a study of format 1 did."""
        data = self.data.model_copy()
        data._splits_by_text = True
        return self.model_copy(update={"data": data})

    @property
    def experiment(self) -> str:
        """Every night of a dated study shares one experiment."""
        undated = re.sub(r"^\{date\}[-_ ./]*|[-_ ./]*\{date\}", "", self.name)
        return self.tracking.experiment or undated or "sweeper"

    @property
    def finalist_examples(self) -> int:
        return 4 * self.budget.train_examples

    @property
    def sources(self) -> list[ModelSource]:
        settings = self.revision, self.trust_remote_code
        return [ModelSource(it.name, it.location, *settings) for it in self.model]

    @property
    def domains(self) -> dict[str, Domain]:
        """The model and every knob, those left at their defaults included."""
        defaults = {name: Choice((knob.default,)) for name, knob in KNOBS.items()}
        return {"model": Choice(tuple(it.name for it in self.model)), **defaults, **self.space}

    @property
    def searched(self) -> dict[str, Domain]:
        return {
            name: domain
            for name, domain in self.domains.items()
            if not isinstance(domain, Choice) or len(domain.values) > 1
        }
