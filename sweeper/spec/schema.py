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
from sweeper.trial import ModelSource
from sweeper.units import parse_duration, parse_size

_STARTED = date.today()  # One date for the whole run, even across midnight.


def _beside_space(text: str, info: ValidationInfo) -> Path:
    assert info.context is not None
    return (info.context["folder"] / Path(text).expanduser()).resolve()


def _file(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError(f"must be a file's name, not {value!r}")
    path = _beside_space(str(value), info)
    if not path.is_file():
        raise ValueError(f"names {path}, which {'is a folder' if path.is_dir() else 'is missing'}")
    return path


def _file_or_share(value: object, info: ValidationInfo) -> Path | float:
    try:
        share = float(str(value).removesuffix("%")) / (100 if str(value).endswith("%") else 1)
    except ValueError:
        return _file(value, info)
    if not 0 < share < 1:
        raise ValueError(f"must be a file, or a share between 0 and 1 such as 0.05, not {value}")
    return share


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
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
    return value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0, le=10_000_000)]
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
    train: Annotated[Path | None, PlainValidator(_file)] = None
    eval: Annotated[Path | float, PlainValidator(_file_or_share)] = 0.05
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    prompt_template: str | None = None
    max_length: Annotated[Count, Field(ge=2)] = 512
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"

    @model_validator(mode="after")
    def _one_shape(self) -> "DataSpec":
        if self.text and (self.prompt or self.completion or self.prompt_template):
            raise ValueError("has both text and a prompt or completion. Keep one of the two.")
        return self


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
    finalists: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)] = 0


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
    seed: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**32)] = 0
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
