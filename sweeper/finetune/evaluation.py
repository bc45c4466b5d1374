"""`sweeper eval`: read how a saved model was trained, and have a worker score it."""

import csv
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sweeper.core.errors import InputError
from sweeper.core.files import Json, find_moved, home_of
from sweeper.core.knobs import TrialConfig
from sweeper.core.measures import PREDICTION_COLUMNS
from sweeper.core.models import ModelSource, holds_adapter
from sweeper.core.scorer import Scorer
from sweeper.data import seen
from sweeper.data.texts import check_first_rows
from sweeper.reporting.terminal import Terminal
from sweeper.saving import model_folder
from sweeper.serving import tools
from sweeper.spec.load import spec_from_dict
from sweeper.spec.resolved import move_files, resolved_space
from sweeper.spec.schema import Spec
from sweeper.study.picked import PickedTrial
from sweeper.training.state import TrainingState
from sweeper.workers.messages import Evaluate
from sweeper.workers.temporary import temporary_worker

_OF_ONE_FILE = ("subset", "split", "sheet", "encoding", "eval", "eval_split", "test")


def origin(
    picked: PickedTrial, source: ModelSource, config: TrialConfig, device: str, folder: Path
) -> Json:
    """What a saved model needs in order to be scored without its study."""
    space = resolved_space(picked.spec)
    space = {key: space[key] for key in space.keys() - {"baseline", "search", "device"}}
    space |= {"model": source.location, "space": {}}
    space["data"].pop("retain", None)
    if not Path(source.location).is_absolute():
        space["revision"] = source.revision
    if config.prompt_template:
        space["data"]["prompt_template"] = config.prompt_template
    return {
        "space": dict(sorted(space.items())),
        "split": picked.spec.data.rules,
        "config": asdict(config),
        "metric": picked.study.manifest.metric.name,
        "device": {"name": device, "type": picked.spec.device.type},
        "home": home_of(folder),
    }


def evaluate(
    folder: Path,
    data: str | None,
    out: Path | None,
    trust_remote_code: bool = False,
    reading: Json | None = None,
) -> tuple[Json, Path]:
    """The scores, and the file of predictions. `reading` has keys under `data`, for that file."""
    if reading and not data:
        raise InputError("--set says how to read the file of --data. Add that.")
    folder = folder.expanduser().resolve()
    gguf = None
    if folder.suffix == ".gguf" and not folder.is_dir():
        if not folder.exists():
            raise InputError(
                f"{folder} is missing. `sweeper train --gguf TYPE` writes such a file."
            )
        tools.find("llama-server")
        gguf = folder
        folder = folder.parent
    state = _finished_training(folder)
    written = _space_where_it_is_now(folder, state)
    other = spec_from_dict(_for_file(written, data, reading or {})) if data else None
    own = _own_spec(written, is_needed=other is None)
    spec = own or other
    assert spec
    if other:
        check_first_rows(other.data)
    scorer = spec.goal.scorer if spec.goal else None
    code = [*([spec.model[0].location] if spec.trust_remote_code else []), *(scorer or ())[:1]]
    if code and not (trust_remote_code or state.origin["home"] == home_of(folder)):
        raise InputError(
            f"The model in {folder} was not trained here, and scoring it would run code from "
            f"{', '.join(map(str, code))}. If you have read that code and trust it, pass "
            "--trust-remote-code."
        )
    rules = state.origin["split"]
    tokenization = spec.as_stored({}, rules).tokenization(spec.sources[0], read_weights=False)
    record = (folder,) if (folder / seen.NAME).exists() else ()
    base: Json = {
        name: state.settings[name] for name in ("revision", "adapter") if name in state.settings
    }
    needs_base = not gguf and written["model"] != str(folder)
    request = Evaluate(
        folder=folder,
        tokenization=replace(tokenization, stop=state.origin["stop"], goes_on_from=record),
        sizes=spec.sample_sizes(),
        digest=state.settings["data digest"],
        other=other.data.under(rules) if other else None,
        has_own_files=own is not None,
        config=TrialConfig(**state.origin["config"]),
        trained_on=state.origin["device"]["name"],
        metric=state.origin["metric"],
        scorer=Scorer.read(*scorer) if scorer else None,
        labels=state.labels,
        predictions=_predictions_path(out or folder, data),
        base=base if needs_base else {},
        gguf=gguf,
    )
    # A model that was trained on a GPU is scored on whatever is here.
    device_type = "cpu" if state.origin["device"]["type"] == "cpu" else "auto"
    with Terminal() as terminal, temporary_worker(device_type, terminal.show_scoring) as ask:
        terminal.status("Starting the trainer")
        scores = ask(request)
    if (count := scores.get("rows_in_training_file")) and scores["rows_are"] == "file":
        terminal.warn(
            f"{count:,} rows are left out, since they or rows of their group have trained or "
            "chosen the model."
        )
    return scores, request.predictions


def _finished_training(folder: Path) -> TrainingState:
    if not (folder / "training.json").exists():
        raise InputError(f"{folder} is not a folder that `sweeper train` wrote: no training.json.")
    state = TrainingState.read(folder)
    if not state.saved or not state.origin:
        why = "does not record its data" if state.saved else "has not finished"
        raise InputError(
            f"The training in {folder} {why}. Run the same `sweeper train` command again, which "
            "repeats no step."
        )
    if missing := model_folder.missing_file(folder):
        raise InputError(f"{folder / missing} is missing.")
    for path in folder.glob("*.safetensors"):
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return state


def _space_where_it_is_now(folder: Path, state: TrainingState) -> Json:
    def moved(name: str) -> str:
        is_file = Path(name).is_absolute()
        found = find_moved(Path(name), state.origin["home"], folder) if is_file else None
        return str(found or name)

    written = deepcopy(state.origin["space"])
    move_files(written, moved)
    if not holds_adapter(folder) and not TrialConfig(**state.origin["config"]).is_for_pairs:
        # A whole model needs its base only as the reference of pairs.
        written = {k: v for k, v in written.items() if k not in ("adapter", "revision")}
        written["model"] = str(folder)
        written["data"].pop("new_tokens", None)
    return written


def _for_file(written: Json, path: str, reading: Json) -> Json:
    """The space with that file for its data. It has the columns of the first one to train on."""
    data = {key: value for key, value in written["data"].items() if key not in _OF_ONE_FILE}
    entries = data["train"] if isinstance(data["train"], list) else [data["train"]]
    first = entries[0] if isinstance(entries[0], dict) else {}
    own = {key: value for key, value in first.items() if key not in (*_OF_ONE_FILE, "weight")}
    space = written | {"data": data | {"train": [own | reading | {"path": path}]}}
    if data["group"] not in ("auto", "row"):
        try:
            check_first_rows(spec_from_dict(space).data)
        except InputError:  # A new file need not have that column.
            space["data"]["group"] = "auto"
    return space


def _own_spec(written: Json, is_needed: bool) -> Spec | None:
    try:
        return spec_from_dict(written)
    except InputError as error:
        if not is_needed:
            return None
        raise InputError(
            f"{error}\nPut the training's files back, or name the rows to score with --data."
        ) from None


def _predictions_path(out: Path, data: str | None) -> Path:
    """Only earlier predictions are replaced, since one slip would otherwise cost the data."""
    path = out.expanduser().resolve()
    path = path / model_folder.EVAL_PREDICTIONS if path.is_dir() else path
    if not path.parent.is_dir():
        raise InputError(f"--out: there is no folder {path.parent}.")
    header: list[str] = []
    with suppress(OSError, ValueError, csv.Error), path.open(encoding="utf-8-sig") as file:
        header = next(csv.reader(file), [])
    is_ours = tuple(header[-len(PREDICTION_COLUMNS) :]) == PREDICTION_COLUMNS
    if path.exists() and (not is_ours or (data and Path(data).expanduser().resolve() == path)):
        raise InputError(f"{path} exists, and would be lost. Name another file with --out.")
    return path
