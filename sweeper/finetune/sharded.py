"""Training under FSDP or DeepSpeed, which accelerate sets up from the user's configuration.

Both act through each module's own forward pass, so this is the stock path. Both also need every
process to run as many batches as the others, so one that is short runs a filler of weight zero.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, GradScalerKwargs
from torch import Tensor

from sweeper.data.example import Example
from sweeper.errors import InputError
from sweeper.finetune.team import Team
from sweeper.training.batch import Batch
from sweeper.training.optimizers import has_bf16_weights
from sweeper.training.stock import StockLoss
from sweeper.training.trainer import INITIAL_LOSS_SCALE, Trainer, dropouts, evaluating


def sharding() -> str | None:
    """What `accelerate launch` was told to shard with."""
    names = ("DeepSpeed", "FSDP")
    asked = (os.environ.get(f"ACCELERATE_USE_{it.upper()}", "").lower() == "true" for it in names)
    return next((name for name, on in zip(names, asked, strict=True) if on), None)


def _accelerator(precision: str) -> Any:
    """The sharding library scales an fp16 loss, as every process must skip the same steps."""
    if not precision.startswith("fp16"):
        return Accelerator()
    scaling = GradScalerKwargs(init_scale=INITIAL_LOSS_SCALE)
    try:
        return Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling])
    except ValueError as error:
        raise InputError(
            f"This trial is in {precision}, so launch it with --mixed_precision fp16: {error}"
        ) from None


class Sharded:
    def __init__(self, trainer: Trainer, team: Team, warn: Callable[[str], None]) -> None:
        self.trainer, self._team, config = trainer, team, trainer.config
        self._batches = self._count(config.effective_batch_size)
        self._names = [name for name, it in trainer.model.named_parameters() if it.requires_grad]
        self._dropouts = dropouts(trainer.model)
        self._accelerator = accelerator = _accelerator(config.precision)
        if has_bf16_weights(trainer.parameters) and accelerator.mixed_precision != "bf16":
            warn(
                "Sharded bf16 weights round small updates away, so this will learn far less than "
                "the trial did. Launch it with --mixed_precision bf16, which keeps fp32 copies."
            )
        accelerator.gradient_accumulation_steps = self._batches
        self._deepspeed = accelerator.state.deepspeed_plugin
        if self._deepspeed:
            self._impose(self._deepspeed.deepspeed_config)
        elif accelerator.state.fsdp_plugin.fsdp_version == 1 and config.method != "full":
            from peft.utils.other import fsdp_auto_wrap_policy

            accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(trainer.model)
        self._model, self._optimizer = accelerator.prepare(trainer.model, trainer.optimizer)
        assert isinstance(trainer.loss, StockLoss)
        trainer.loss.forward = self._model

    def _impose(self, settings: dict[str, Any]) -> None:
        """The pick decides the batch, the clipping, the optimizer and its schedule."""
        for key in ("train_batch_size", "optimizer", "scheduler"):
            settings.pop(key, None)
        settings.update(
            train_micro_batch_size_per_gpu=self.trainer.config.batch_size,
            gradient_accumulation_steps=self._batches,
            gradient_clipping=self.trainer.config.max_grad_norm,
            zero_allow_untested_optimizer=True,
            zero_force_ds_cpu_optimizer=False,
        )
        if settings.get("fp16", {}).get("enabled"):
            settings["fp16"].setdefault("initial_scale_power", int(math.log2(INITIAL_LOSS_SCALE)))

    def _count(self, examples: int) -> int:
        return math.ceil(examples / self._team.size / self.trainer.config.batch_size)

    def _in_step(self, examples: Sequence[Example], count: int) -> Iterator[tuple[Batch, bool]]:
        """`count` batches, and whether each is real."""
        real = self.trainer.micro_batches(self._team.share(examples))
        (filler,) = self.trainer.micro_batches([min(examples, key=len)])
        for place, batch in enumerate(real + [filler] * (count - len(real))):
            yield batch.to(self._team.device, self.trainer.backend), place < len(real)

    def step(self, examples: Sequence[Example], rate: float) -> float | Tensor:
        accelerator, n_trained = self._accelerator, sum(it.n_trained for it in examples)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        total: float | Tensor = 0.0
        for batch, real in self._in_step(examples, self._batches):
            with accelerator.accumulate(self._model):
                loss = self.trainer.loss(batch) * (real / n_trained)
                # Both libraries average over batches and processes, and this loss is to be summed.
                accelerator.backward(loss * self._batches * self._team.size)
                if accelerator.sync_gradients and (limit := self.trainer.config.max_grad_norm):
                    accelerator.clip_grad_norm_(self._model.parameters(), limit)
                self._optimizer.step()
                self._optimizer.zero_grad()
            total += loss.detach()
        return total

    def evaluate(self, examples: Sequence[Example], hits: Tensor) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._team.device)
        with evaluating(self._dropouts):
            for batch, real in self._in_step(examples, self._count(len(examples))):
                total += self.trainer.loss(batch, hits if real else None) * real
        return total

    def weights(self) -> dict[str, Tensor]:
        """Every process must call this, and the first gets them."""
        if not self._deepspeed:
            whole = self._accelerator.get_state_dict(self._model)
            return {name: whole[name] for name in self._names if self._team.leads}
        from deepspeed.utils import safe_get_full_fp32_param
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # Or models loaded from here on would be sharded too.
        named = dict(self.trainer.model.named_parameters())
        weights = ((name, safe_get_full_fp32_param(named[name])) for name in self._names)
        return {k: (named[k] if it is None else it).detach().cpu() for k, it in weights}

    def save(self, folder: Path) -> None:
        self._accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self._accelerator.load_state(str(folder))
