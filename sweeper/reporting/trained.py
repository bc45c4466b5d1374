"""What a final training ends with."""

import json
from pathlib import Path

from sweeper.finetune.journal import Journal
from sweeper.reporting.chosen import Chosen
from sweeper.units import format_duration, format_size

_SHOWN = 300  # characters


def print_trained(chosen: Chosen, journal: Journal, folder: Path) -> None:
    for sample in journal.samples:
        for name in ("prompt", "expected", "before", "after"):
            text = sample[name]
            if len(text) > _SHOWN:
                text = f"…{text[-_SHOWN:]}" if name == "prompt" else f"{text[:_SHOWN]}…"
            print(f"{name:>8}: {json.dumps(text, ensure_ascii=False)}")
        print()
    first, last = journal.evaluations[0], journal.evaluations[-1]
    print(f"Eval loss:      {first['eval_loss']:.4f} -> {last['eval_loss']:.4f}")
    if merges := journal.usage.get("merged_eval_loss"):
        saved, *others = sorted(merges, key=merges.get)
        rest = "".join(f"; on the {kind} one it would be {merges[kind]:.4f}" for kind in others)
        print(f"Merged:         eval loss {merges[saved]:.4f}, saved on the {saved} base{rest}")
    print(f"Token accuracy: {first['token_accuracy']:.1%} -> {last['token_accuracy']:.1%}")
    pace = f"{journal.tokens / journal.seconds:,.0f} tokens/s"
    print(f"Steps:          {journal.step:,} in {format_duration(journal.seconds)}, at {pace}")
    if journal.peak_memory_bytes:
        promised = format_size(chosen.trial.numbers["peak_memory_bytes"])
        print(f"Peak memory:    {format_size(journal.peak_memory_bytes)} (the sweep: {promised})")
    is_adapter = (folder / "adapter_config.json").exists()
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    print(f"Load it with:   {loader}.from_pretrained({str(folder)!r})")
    if template := journal.usage.get("prompt_template"):
        turn = ", as a user's turn" * journal.usage["chat"]
        print(f"Prompt it with: {template!r}{turn}")
    if is_adapter and (stops := journal.usage.get("eos_token_id")):
        print(f"Stop it with:   generate(..., eos_token_id={stops})")
