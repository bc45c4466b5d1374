"""The sections of space.yaml. A validator's message completes "<section>.<key> ..."."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

from sweeper.core.files import Json
from sweeper.core.knobs import KNOBS, SPACE_KNOBS, defaults
from sweeper.core.models import ModelSource
from sweeper.spec.domains import Choice, Domain, ends, searched
from sweeper.spec.values import (
    ANY_CASE,
    NOT_A_FLAG,
    Adapter,
    ChatTemplate,
    Count,
    Encoding,
    GpuName,
    Metric,
    Models,
    Name,
    NewTokens,
    PostgresUrl,
    PromptTemplate,
    Seconds,
    Size,
    Sources,
    SourcesOrShare,
)

_STARTED = date.today()  # One date for the whole run, even across midnight.
FINALIST_LENGTH = 4  # times the examples of a trial


class Section(BaseModel):
    """Unknown keys are refused, and a key that is left blank takes its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, written: Any) -> Any:
        if isinstance(written, dict):
            known = cls.model_fields
            return {k: v for k, v in written.items() if v is not None or k not in known}
        return written


class DataSpec(Section):
    train: Sources = ()
    eval: SourcesOrShare = 0.05
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    sheet: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    prompt_template: PromptTemplate | None = None
    chat: bool = False
    chat_template: ChatTemplate | None = None
    new_tokens: NewTokens = ()
    max_length: Annotated[int, Field(ge=2, le=10_000_000), NOT_A_FLAG] = 512
    encoding: Encoding = "utf-8"
    # A study that began in format 1 holds rows out by their text and not their cells, and its
    # trials take the examples in the same order on each pass.
    _is_format_1: bool = False

    @property
    def is_format_1(self) -> bool:
        return self._is_format_1

    @model_validator(mode="after")
    def _one_shape(self) -> "DataSpec":
        pair = self.prompt or self.completion or self.prompt_template
        if (self.chosen or self.rejected) and (self.completion or self.text):
            raise ValueError(
                "has both a pair's columns and a completion or text. Keep one of the two."
            )
        shapes = {"text": self.text, "messages": self.messages, "a prompt or completion": pair}
        if len(named := [name for name, value in shapes.items() if value]) > 1:
            raise ValueError(f"has both {named[0]} and {named[1]}. Keep one of the two.")
        held = self.eval if isinstance(self.eval, tuple) else self.train
        for key, sources in (("subset", self.train), ("split", self.train), ("eval_split", held)):
            files = sources and all(
                isinstance(source, Path) and source.is_file() for source in sources
            )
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
    type: Annotated[Literal["auto", "cuda", "rocm", "cpu"], ANY_CASE] = "auto"
    memory_limit: Size | None = None
    workers: Count | None = None
    gpu: GpuName | None = None  # a known card to plan for
    capability: Annotated[float, Field(ge=5, lt=20)] | None = None


class Goal(Section):
    """The training that will really be run."""

    epochs: Any = 1  # as it is written. `Spec.domains` has it checked.
    metric: Metric = "eval_loss"
    time: Seconds | None = None

    @property
    def scorer(self) -> tuple[Path, str] | None:
        """The file and the name of the user's own function."""
        file, _, name = self.metric.rpartition(":")
        return (Path(file), name) if file else None


class Budget(Section):
    trials: Count = 24
    time: Seconds | None = None
    hang_timeout: Seconds = 600
    train_examples: Count = 256
    eval_examples: Count = 64
    full_trainings: Annotated[float, Field(gt=0, le=1000), NOT_A_FLAG] = 2


class Search(Section):
    sampler: Annotated[Literal["tpe", "random", "grid"], ANY_CASE] = "tpe"
    predict_memory: bool = True
    share_training: bool = True
    stop_early: bool = True
    finalists: Annotated[int, Field(ge=0), NOT_A_FLAG] = 0


class Tracking(Section):
    uri: str | None = None
    experiment: Name | None = None


class Cluster(Section):
    ray: str | None = None


def dated(text: str) -> str:
    return text.replace("{date}", _STARTED.isoformat())


@dataclass(frozen=True)
class Tokenization:
    """All that decides the tokens of a study's data, for one model."""

    model: ModelSource
    data: DataSpec
    seed: int
    check_stop_token: bool  # Look in the weights for whether the model knows how a turn ends.


@dataclass(frozen=True)
class SampleSizes:
    """How many examples a study's trials need."""

    train: int
    timed: int
    held_out: int
    longest: int
    with_rows: bool = False  # the held-out rows as the file has them, for a scorer


class Spec(Section):
    """A whole space.yaml. Other parts get only the sections that they need."""

    name: Name
    model: Models
    adapter: Adapter | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32), NOT_A_FLAG] = 0
    revision: str | None = None
    trust_remote_code: bool = False
    data: DataSpec = DataSpec()
    device: DeviceSpec = DeviceSpec()
    goal: Goal | None = None
    budget: Budget = Budget()
    space: Json = {}  # Once loaded it holds domains, also of the knobs in other sections.
    baseline: Json = {}  # today's settings, by knob
    search: Search = Search()
    tracking: Tracking = Tracking()
    storage: PostgresUrl | None = None
    cluster: Cluster = Cluster()

    def as_format_1(self) -> "Spec":
        """This space, holding out the rows that a study of format 1 did."""
        data = self.data.model_copy()
        data._is_format_1 = True  # noqa: SLF001
        return self.model_copy(update={"data": data})

    @property
    def experiment(self) -> str:
        """Every night of a dated study shares one experiment."""
        undated = re.sub(r"^\{date\}[-_ ./]*|[-_ ./]*\{date\}", "", self.name)
        return self.tracking.experiment or undated or "sweeper"

    @property
    def most_trials(self) -> int | None:
        """With a goal, `budget.trials` is a limit only if it is given."""
        is_given = "trials" in self.budget.model_fields_set
        return self.budget.trials if is_given or not self.goal else None

    @property
    def baseline_point(self) -> Json:
        """A knob that it does not name has the space's fixed value, or else its default."""
        point: Json = {name: ends(domain)[0] for name, domain in self.domains.items()}
        point |= defaults(name for name in self.searched if name in SPACE_KNOBS)
        return {**point, **self.baseline}

    def largest(self, knob: str) -> int:
        own = [self.baseline_point[knob]] if self.baseline else []
        return int(max([*ends(self.domains[knob]), *own]))

    @property
    def templates(self) -> list[str]:
        """The prompt templates that are searched, or else one blank."""
        return [str(template) for template in ends(self.domains["prompt_template"])]

    def data_with(self, template: str) -> DataSpec:
        return self.data.model_copy(update={"prompt_template": template}) if template else self.data

    def tokenization(
        self, model: ModelSource, read_weights: bool = True, template: str = ""
    ) -> Tokenization:
        has_adapters = ends(self.domains["method"]) != ("full",)
        return Tokenization(
            model, self.data_with(template), self.seed, read_weights and has_adapters
        )

    def sample_sizes(self, timed_steps: int = 1) -> SampleSizes:
        examples = self.budget.train_examples
        step = self.largest("effective_batch_size")
        return SampleSizes(
            train=0 if self.goal else examples * (FINALIST_LENGTH if self.search.finalists else 1),
            timed=step * max(1, min(timed_steps, examples // step)),
            held_out=self.budget.eval_examples,
            longest=self.largest("batch_size"),
            with_rows=bool(self.goal and self.goal.scorer),
        )

    @property
    def sources(self) -> list[ModelSource]:
        settings = self.revision, self.trust_remote_code, self.adapter, self.data.new_tokens
        return [ModelSource(model.name, model.location, *settings) for model in self.model]

    @property
    def domains(self) -> dict[str, Domain]:
        """The model and every knob, those left at their defaults included."""
        unset = {name: Choice((knob.default,)) for name, knob in KNOBS.items()}
        return {
            "model": Choice(tuple(model.name for model in self.model)),
            **unset,
            **self.space,
        }

    @property
    def searched(self) -> dict[str, Domain]:
        return searched(self.domains)


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default)
    for name, field in Spec.model_fields.items()
    if isinstance(field.default, Section)
} | {"goal": Goal}
