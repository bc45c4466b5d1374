"""Where a saved model can go: its GGUF files' scores, and the commands that serve it."""

import json
import re
import shlex
from pathlib import Path

from sweeper.core.files import Json
from sweeper.core.intervals import Interval
from sweeper.core.measures import CHOSEN_LOSS, EVAL_LOSS, Measure
from sweeper.core.models import holds_adapter
from sweeper.core.units import format_size
from sweeper.reporting.scores import goal_metric, other_tokens, rows_in_words, score_text
from sweeper.reporting.summary import new_table, print_table
from sweeper.training.state import TrainingState

_NOTABLE_LOSS = 0.01  # Rounding alone can raise a loss clearly, by less than this share.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # that its --max-lora-rank takes, from the default
# What vLLM refuses in an adapter's settings, or passes over in silence.
_NOT_IN_VLLM = {
    "use_dora": "DoRA",
    "trainable_token_indices": "new tokens",
    "modules_to_save": "whole trained modules",
    "target_parameters": "adapters on stacked experts",
    "rank_pattern": "several ranks",
    "alpha_pattern": "several alphas",
}


def _measures(scores: Json) -> list[Measure]:
    loss = CHOSEN_LOSS if CHOSEN_LOSS.name in scores else EVAL_LOSS
    return list(dict.fromkeys([goal_metric(scores), loss]))


def _verdict(scores: Json) -> str:
    """Against the trained model, on the same rows."""
    worse = []
    for measure in _measures(scores):
        if f"change_in_{measure.name}" not in scores:
            return "not compared"
        change = Interval.named(scores, f"change_in_{measure.name}")
        if not change.excludes(0) or change.value * measure.better > 0:
            continue
        if measure not in (EVAL_LOSS, CHOSEN_LOSS):
            worse.append(f"lower {measure.label}")
        elif (
            rise := change.value / max(scores[measure.name] - change.value, 1e-9)
        ) > _NOTABLE_LOSS:
            worse.append(f"{rise:.0%} more loss")
    return ", ".join(worse) or "as good"


def smallest_as_good(served: Json) -> str | None:
    as_good = (kind for kind, scores in served.items() if _verdict(scores) == "as good")
    return min(as_good, key=lambda kind: served[kind]["bytes"], default=None)


def to_serve(served: Json) -> str:
    return smallest_as_good(served) or max(served, key=lambda kind: served[kind]["bytes"])


def print_served(state: TrainingState, folder: Path) -> None:
    by_size = sorted(state.served.items(), key=lambda pair: -pair[1]["bytes"])
    first = by_size[0][1]
    measures = _measures(first)
    print(f"\nEach file as llama-server runs it, on {rows_in_words(first)}:")
    table = new_table(["model", "size", *(each.label for each in measures), "against the trained"])

    def cells(scores: Json) -> list[str]:
        return [score_text(scores, each).replace("95% interval ", "") for each in measures]

    if state.test:
        weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        name = "trained adapter" if holds_adapter(folder) else "trained"
        table.add_row(name, format_size(weights), *cells(state.test), "")
    for kind, scores in by_size:
        table.add_row(kind, format_size(scores["bytes"]), *cells(scores), _verdict(scores))
    print_table(table)
    print("The brackets hold 95% intervals.", end=" ")
    if smallest := smallest_as_good(state.served):
        print(f"The smallest that is as good within noise is {smallest}.")
    else:
        print("No file is known to be as good as the trained model. Try q8_0 or f16.")
    if difference := other_tokens(first):
        print(difference)


def commands(state: TrainingState, folder: Path, gguf: Path | None) -> dict[str, str]:
    """By what each does. The last is the readiest way to chat."""
    found = {"Serve it": _vllm(folder)}
    given = "input('> ')"
    answer = ""
    if not state.usage.get("is_text"):
        system = state.usage.get("system")
        before = f"dict(role='system', content={system!r}), " if system else ""
        given = f"[{before}dict(role='user', content={given})]"
        answer = "[-1]['content']"
    script = (
        f"import transformers; chat = transformers.pipeline('text-generation', {str(folder)!r}); "
        f"print(chat({given}, do_sample=False)[0]['generated_text']{answer})"
    )
    found["Chat with it"] = f"python -c {_quoted(script)}"
    if (folder / "Modelfile").exists():
        name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")[:60] or "tuned"
        create = shlex.join(["ollama", "create", name, "-f", str(folder / "Modelfile")])
        found["With Ollama"] = f"{create} && ollama run {name}"
    if gguf:
        found["With llama.cpp"] = shlex.join(["llama-cli", "-m", str(gguf), "--temp", "0"])
    return found


def _quoted(script: str) -> str:
    """Double quotes read better around Python's single ones, where they are safe."""
    return shlex.quote(script) if re.search(r'["$`\\!]', script) else f'"{script}"'


def _vllm(folder: Path) -> str:
    if not holds_adapter(folder):
        return shlex.join(["vllm", "serve", str(folder)])
    adapter = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    rank = next((each for each in _VLLM_RANKS if each >= adapter["r"]), None)
    causes = [words for key, words in _NOT_IN_VLLM.items() if adapter.get(key)]
    if causes := causes + ([] if rank else [f"a rank above {_VLLM_RANKS[-1]}"]):
        return f"vLLM needs --merge first, as it takes no adapter with {' or '.join(causes)}."
    command = ["vllm", "serve", adapter["base_model_name_or_path"], "--tokenizer", str(folder)]
    command += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={folder}"]
    return shlex.join(command)
