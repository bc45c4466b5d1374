"""A trial's own model: new modules and adapters around a base's shared, frozen tensors."""

from copy import deepcopy

import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sweeper.core.knobs import TrialConfig
from sweeper.core.models import is_attention
from sweeper.training.loading import resident_tensors
from sweeper.training.precision import compute_dtype

# PiSSA's exact SVD takes many minutes on a large model, and the randomised one seconds.
_INITS = {"default": True, "olora": "olora", "pissa": "pissa_niter_16"}


def alters_base(config: TrialConfig) -> bool:
    return config.method == "full" or config.lora_init != "default"


def make_trainable(base: PreTrainedModel, config: TrialConfig, seed: int) -> PreTrainedModel:
    """The model to train. Unless `alters_base`, the base is untouched and can serve again."""
    torch.manual_seed(seed)
    if config.method == "full":
        return base.requires_grad_(True)
    model = base
    if not alters_base(config):
        # Unloading adapters leaves hooks behind, so each trial gets a copy and throws it away.
        model = deepcopy(base, {id(tensor): tensor for tensor in resident_tensors(base)})
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = compute_dtype(config.precision)
    return get_peft_model(model, lora_config(model, config)).get_base_model().train()


def lora_config(model: PreTrainedModel, config: TrialConfig) -> LoraConfig:
    targets: str | list[str] = config.lora_targets
    if targets == "attention":
        targets = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and is_attention(name)
        ]
    elif targets != "all-linear":
        targets = config.lora_targets.split(",")
    return LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        use_dora=config.method == "dora",
        init_lora_weights=_INITS[config.lora_init],
    )
