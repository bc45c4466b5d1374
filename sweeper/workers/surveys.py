"""A survey of the data is kept, so that seeing it again needs no worker and no slow import."""

from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from sweeper.data.cache import cached, contents, name_for
from sweeper.data.survey import Survey
from sweeper.workers.messages import Ask, SurveyData

_STORED = TypeAdapter(Survey)


def survey_of(request: SurveyData, ask: Ask) -> Survey:
    model = request.tokenization.model
    state = _state_of(model.location, model.revision)
    if request.dump or model.adapter or model.trust_remote_code or not state:
        return ask(request)
    data = request.tokenization.data
    parts = data, data.held_out(), data.tested(), data.of_other(data.retain)
    files = [list(contents(part)) for part in parts if part]
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    name = name_for(request, state, files, code, version("transformers"), version("tokenizers"))

    def write(path: Path) -> None:
        path.write_bytes(_STORED.dump_json(ask(request)))

    return _STORED.validate_json(cached(f"{name}.json", write).read_bytes())


def _state_of(location: str, revision: str | None) -> object:
    """It changes with the model's files. None leaves it to the worker to say what is wrong."""
    if Path(location).is_dir():
        files = sorted(path for path in Path(location).rglob("*") if path.is_file())
        return [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in files]
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(location, "config.json", revision=revision)  # It names the commit.
    except Exception:  # noqa: BLE001 - the hub's errors have no common base
        return None
