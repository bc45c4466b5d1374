"""Any architecture that transformers has, at a tiny size, and our trainer beside its own pass."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from transformers import AutoConfig, PreTrainedConfig

from sweeper.core.models import ModelSource
from sweeper.devices.opening import backend_of
from sweeper.models.adapters import make_trainable
from sweeper.models.examining import examine
from sweeper.models.loading import load_base
from sweeper.models.multimodal import loader_for
from sweeper.models.precision import weight_dtype
from sweeper.spec.rules import Rules
from sweeper.training.trainer import Trainer
from tests import tiny

_SIZES = {
    64: "hidden_size n_embd d_model embed_dim dim emb_dim word_embed_proj_dim lru_width "
    "attention_hidden_size embedding_size out_hidden_size mamba_d_ssm hidden_dim",
    128: "intermediate_size ffn_dim n_inner ffn_hidden_size d_ff decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size dff d_inner",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim v_head_dim linear_key_head_dim linear_value_head_dim kv_channels "
    "hidden_size_per_layer_input mamba_d_state state_size mamba_chunk_size chunk_size mamba_d_head",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_n_heads",
    6: "sliding_window",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts encoder_layers depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    0: "pad_token_id eos_token_id num_kv_shared_layers",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_CHANGES = {
    "granite": dict(logits_scaling=4.0, residual_multiplier=0.5, attention_multiplier=0.1),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "gemma4_text": dict(num_kv_shared_layers=2, final_logit_softcapping=2.0)
    | dict(layer_types=["sliding_attention", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "mamba2": dict(num_heads=8),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=6),
    "falcon_h1": dict(mamba_d_ssm=128),
}
_MOST_PARAMETERS = 20_000_000


class DoesNotBuild(Exception):
    """These sizes make no working model of that architecture."""


def _shrunk(config):
    """The settings that make it tiny."""
    written = config.to_dict()
    changes = {k: v for k, v in _SMALL.items() if isinstance(written.get(k), int)}
    needed = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
    changes |= {name: _SMALL[name] for name in needed if written.get(name, 0) is None}
    if "kv_lora_rank" in changes:  # Latent attention has no grouped heads.
        changes |= dict(num_key_value_heads=4) | ({"head_dim": 8} if "head_dim" in changes else {})
    depth = next((written[k] for k in ("num_hidden_layers", "n_layer") if written.get(k)), None)
    for name, value in written.items():
        if isinstance(value, list) and len(value) == depth:  # One of each kind, if there is room.
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            changes[name] = (kinds * 4)[:4]
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | _shrunk(part)
    changes |= {"initializer_range": 0.1} if "initializer_range" in written else {}
    changes |= {"is_decoder": True} if "is_decoder" in written else {}
    return changes | _CHANGES.get(config.model_type, {})


def save_model(folder, architecture, **changes):
    torch.manual_seed(0)
    try:
        settings = _shrunk(AutoConfig.for_model(architecture)) | changes
        config = AutoConfig.for_model(architecture, **settings)
        with torch.device("meta"):
            empty = loader_for(config).from_config(deepcopy(config))
        assert sum(p.numel() for p in empty.parameters()) < _MOST_PARAMETERS, "it is too large"
        model = loader_for(config).from_config(config, dtype=torch.float32)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.ndim == 1 and "A_log" not in name:
                    parameter.add_(torch.randn_like(parameter) / 10)
        model.save_pretrained(folder)
        own_loss(load(folder), tiny.examples(1)).backward()
    except Exception as error:
        raise DoesNotBuild(f"{type(error).__name__}: {error}") from error
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    return loader_for(config).from_pretrained(folder, attn_implementation="eager").eval()


def own_loss(model, examples):
    """The mean loss, from the logits that the model gives each example alone."""
    total = 0
    for example in examples:
        tokens, trained = torch.tensor(example.tokens).long(), torch.tensor(example.trained)
        logits = model(input_ids=tokens[None].to(model.device), use_cache=False).logits[0].cpu()
        total += F.cross_entropy(logits[:-1][trained[1:]].float(), tokens[trained], reduction="sum")
    return total / sum(example.n_trained for example in examples)


def trainer_for(folder, device, source=None, **knobs):
    """As a study would build it."""
    facts = examine(source or ModelSource("tiny", str(folder)))
    point = dict(model="tiny", precision="fp32", lora_rank=4, batch_size=3) | knobs
    rules = Rules(device, {"tiny": facts})
    config = rules.resolve(point) or rules.resolve(point | {"checkpointing": False})
    where = backend_of(device).torch_device
    base = load_base(facts.source, config.quantization, weight_dtype(config.precision), where)
    return Trainer(make_trainable(base, config, 0, facts.source), config, device, longest=24)


def errors(folder, trainer, stock=None, examples=None):
    """Relative to stock transformers and peft: of one step's loss, and of its worst gradient."""
    from peft import get_peft_model

    stock, examples = stock or load(folder), examples or tiny.examples(5)
    ours = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    if trainer.config.method != "full":
        # Gemma 3n passes some adapters over while it trains, so those stay at zero.
        trainer.accumulate(trainer.batch(examples[:1]), 1)
        unused = {name for name, p in ours.items() if p.grad is None}
        ours = {name: p for name, p in ours.items() if name not in unused}
        trainer.optimizer.zero_grad()
        stock = get_peft_model(stock, deepcopy(trainer.model.peft_config["default"]))
        stock = stock.get_base_model().eval()
        with torch.no_grad():
            for name, parameter in ours.items():
                stock.get_parameter(name).copy_(parameter.normal_("magnitude" in name, 0.02).cpu())
    (expected := own_loss(stock, examples)).backward()
    n_trained = sum(example.n_trained for example in examples)
    loss = sum(trainer.accumulate(batch, n_trained) for batch in trainer.micro_batches(examples))
    theirs = {name: stock.get_parameter(name).grad for name in ours}
    theirs = {name: grad for name, grad in theirs.items() if grad is not None}
    floor = max(grad.norm() for grad in theirs.values()) / 100
    gaps = [
        (ours[n].grad.cpu() / trainer.scaler.get_scale() - g).norm() / max(g.norm(), floor)
        for n, g in theirs.items()
    ]
    return abs(loss.item() / expected.item() - 1), torch.stack(gaps).max().item()
