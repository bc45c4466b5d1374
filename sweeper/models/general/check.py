"""Try each lean part against the model's own forward pass, on two short rows of made-up tokens.

A part is on only if it gives the model's own result, so a model that is newer than this code gets
what it allows and never a wrong loss.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from sweeper.core.errors import InputError, first_line
from sweeper.core.knobs import TrialConfig
from sweeper.data.example import Example
from sweeper.data.prefixes import in_sharing_order
from sweeper.devices.device import Device
from sweeper.models.batch import Batch
from sweeper.models.fused.compute import Compute
from sweeper.models.general.blocks import FusedMlp, FusedNorm
from sweeper.models.general.loss import GeneralLoss
from sweeper.models.general.structure import Parts, by_structure, mlp_layers
from sweeper.models.head import LogitRule
from sweeper.models.held_prefix import HeldPrefix
from sweeper.models.out_of_memory import out_of_memory_message
from sweeper.models.own_forward import OwnForward

_LENGTHS = 10, 7
# Relative errors that count as rounding: in fp32, and in 16 bits or int8.
_CLOSE, _ROUGHLY = 1e-3, 0.05
_REFUSED_FROM = 5  # times that, since a refusal costs more than a part that is off
_LOUD = 40.0  # times a usual activation, to bring out a clamp
_log = logging.getLogger(__name__)


class Check:
    """Making one runs the model's own forward pass, and refuses a model that is not causal."""

    def __init__(self, forward: OwnForward, config: TrialConfig, where: torch.device) -> None:
        self._forward, self._model, self._where = forward, forward.model, where
        self._is_exact = config.precision == "fp32" and config.quantization != "int8"
        self._tolerance = _CLOSE if self._is_exact else _ROUGHLY
        self._generator = torch.Generator().manual_seed(0)
        # The lowest ids are mostly special tokens.
        size, rng = len(self._model.get_input_embeddings().weight), np.random.default_rng(0)
        ids = min(200, size // 2), min(2000, size)
        self._first, self._second, self._other = (
            rng.integers(*ids, length, dtype=np.int32) for length in (*_LENGTHS, _LENGTHS[0])
        )
        half = _LENGTHS[0] // 2
        try:
            self._own = torch.cat([self._logits(row) for row in (self._first, self._second)])
            other_end = self._logits(np.concatenate([self._first[:half], self._other[half:]]))
            padded = self._logits(self._first, self._second)[: len(self._own)]
        except Exception as error:
            if out_of_memory_message(error):
                raise
            _log.warning("The model's own forward pass failed.", exc_info=True)
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"{config.model} cannot be run on text alone ({cause}).") from None
        if not self._own.isfinite().all():
            return  # Scoring it says what to do about that.
        if self._error(other_end[:half], self._own[:half]) > _REFUSED_FROM * self._tolerance:
            raise InputError(
                f"{config.model} lets a token see those after it, so it would learn to copy its "
                "targets. Name a causal language model."
            )
        if self._error(padded, self._own) > _REFUSED_FROM * self._tolerance:
            raise InputError(
                f"{config.model} gives a row other logits in a batch than alone, so its loss would "
                "depend on the batch size."
            )

    def parts(self, compute: Compute, device: Device, flat: bool, longest: int) -> Parts:
        """`flat` says whether the flat row is wanted, and `longest` is the longest row's length."""
        seeming = by_structure(self._model)
        found = Parts(head=seeming.head and self._attempt(self._logit_rule))
        if seeming.flat and flat:
            found = replace(found, flat=bool(self._attempt(lambda: self._can_be_flat(longest))))
            found = replace(found, held_prefix=found.flat and bool(self._attempt(self._can_hold)))
        self._forward.lay_flat(False)
        modules = dict(self._model.named_modules())
        mlps = {name: self._attempt(self._gelu, modules[name], compute) for name in seeming.mlps}
        norms = {
            name: self._attempt(self._offset, modules[name], compute) for name in seeming.norms
        }
        fused = replace(
            found,
            mlps={name: gelu for name, gelu in mlps.items() if gelu is not None},
            norms={name: offset for name, offset in norms.items() if offset is not None},
            adapters=True,
        )
        return fused if self._attempt(self._is_right, fused, compute, device) else found

    def _attempt(self, function: Callable[..., Any], *arguments: object) -> Any:
        """A model may reject a part in any way that it likes."""
        try:
            return function(*arguments)
        except Exception as error:
            if out_of_memory_message(error):
                raise
            _log.warning("A lean part is off, as the model rejects it.", exc_info=True)
            return None

    def _logits(self, *rows: np.ndarray) -> Tensor:
        examples = [Example(row, np.arange(len(row)) > 0) for row in rows]
        batch = Batch.of(examples, padded=not self._forward.is_flat, longest=0)
        return self._forward(replace(batch, numbers=batch.numbers.to(self._where))).float()

    def _agree(self, ours: Tensor, theirs: Tensor, everywhere: bool = False) -> bool:
        return (
            ours.shape == theirs.shape and self._error(ours, theirs, everywhere) <= self._tolerance
        )

    def _error(self, ours: Tensor, theirs: Tensor, everywhere: bool = False) -> float:
        """Rounding can send a few tokens to other experts, so in 16 bits the median counts."""
        ours, theirs = (x.float() - x.float().mean(-1, keepdim=True) for x in (ours, theirs))
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).add(1e-9)
        return float(errors.max() if self._is_exact or everywhere else errors.median())

    def _logit_rule(self) -> LogitRule | None:
        """The head is made to give known numbers, tiny to huge, to see what becomes of them."""
        given: list[Tensor] = []

        def give(_: Module, inputs: object, output: Tensor) -> Tensor:
            sizes = torch.logspace(-3, 6, _LENGTHS[0], device=output.device)[:, None]
            given.append(sizes * torch.linspace(-1, 1, output.shape[-1], device=output.device))
            return given[-1].clone().view(output.shape)

        with self._model.get_output_embeddings().register_forward_hook(give):
            logits = self._logits(self._first)
        (known,) = given
        scale = float(f"{logits[0, -1] / known[0, -1]:.6g}")
        is_capped = logits[-1, -1] < scale * known[-1, -1] / 2
        cap = float(logits[-1, -1]) if is_capped else 0.0
        due = cap * torch.tanh(known * scale / cap) if cap else known * scale
        is_right = logits.shape == due.shape and torch.allclose(logits, due, rtol=1e-4)
        return LogitRule(scale, cap) if is_right else None

    def _can_be_flat(self, longest: int) -> bool:
        self._forward.lay_flat(True)
        both, start = self._logits(self._first, self._second), _LENGTHS[0]
        after_another = self._logits(self._other, self._second)
        # These rows are too short to show a window that the model keeps only in its mask.
        window = getattr(self._model.config.get_text_config(), "sliding_window", None)
        kinds = getattr(self._model.config.get_text_config(), "layer_types", None)
        has_window = window and window < longest and (not kinds or "sliding_attention" in kinds)
        is_apart = self._agree(after_another[start:], both[start:], everywhere=True)
        is_right = self._agree(both[:start], self._own[:start])
        is_right &= self._agree(both[start:], self._own[start:])
        has_own_window = has_window and not self._forward.windows
        return is_apart and is_right and not has_own_window and self._can_share()

    def _can_share(self) -> bool:
        """A row that goes on from another's prefix needs the model to follow its positions."""
        branch = np.concatenate([self._first[:-1], self._other])
        rows = np.concatenate([self._first, self._second]), branch
        examples = in_sharing_order([Example(row, np.arange(len(row)) > 0) for row in rows])
        found = []
        for share in (True, False):
            batch = Batch.of(examples, padded=False, longest=0, lean=True, share=share)
            batch = replace(batch, numbers=batch.numbers.to(self._where))
            found.append(self._forward(batch).float()[batch.predictors[-_LENGTHS[1] :]])
        return self._agree(found[0], found[1])

    def _can_hold(self) -> bool:
        """Each module must attend just once, since a held prefix finds its keys by the module."""
        prefix = HeldPrefix(self._first[: _LENGTHS[0] // 2])
        example = Example(self._first, np.arange(len(self._first)) > len(prefix))
        alone = Batch.of([prefix.example], padded=False, longest=0, lean=True)
        rest = Batch.of([example], padded=False, longest=0, lean=True, prefix=prefix)
        for batch in (replace(alone, prefix=prefix, is_prefix=True), rest):
            logits = self._forward(replace(batch, numbers=batch.numbers.to(self._where))).float()
        return self._agree(logits, self._own[len(prefix) : _LENGTHS[0] - 1])

    def _gelu(self, module: Module, compute: Compute) -> bool | None:
        """Whether that MLP is gated by GELU or by SiLU, and None if the fused one differs."""
        layers, ramp = mlp_layers(module), torch.linspace(-6, 6, 50, device=self._where)
        assert layers
        gates = [m for m in module.children() if not list(m.parameters()) and not _is_dropout(m)]
        curve = gates[0](ramp.clone()) if gates else F.silu(ramp)
        gelu = torch.allclose(curve, F.gelu(ramp, approximate="tanh"), atol=1e-5)
        if not gelu and not torch.allclose(curve, F.silu(ramp), atol=1e-5):
            return None
        fused, x = FusedMlp(*layers, compute, gelu), self._noise(layers[0][0].in_features, compute)
        return gelu if self._same_result(module, fused, x) else None

    def _offset(self, module: Any, compute: Compute) -> float | None:
        x = self._noise(len(module.weight), compute)
        fits = (
            o for o in (0.0, 1.0) if self._same_result(module, FusedNorm(module, compute, o), x)
        )
        return next(fits, None)

    def _noise(self, width: int, compute: Compute) -> Tensor:
        sizes = torch.tensor([1.0, 1.0, 0.02, _LOUD])[:, None]
        noise = sizes * torch.randn(1, len(sizes), width, generator=self._generator)
        return noise.to(self._where, compute.dtype)

    def _same_result(self, module: Module, fused: Callable[[Tensor], Tensor], x: Tensor) -> bool:
        with self._forward.autocast(self._where.type):
            own = module(x.clone())
        finite = own.isfinite().all(-1)  # The loud row may overflow fp16.
        return self._agree(fused(x)[finite], own[finite], everywhere=True)

    def _is_right(self, parts: Parts, compute: Compute, device: Device) -> bool:
        trial = GeneralLoss(self._forward, replace(parts, flat=False), compute, device)
        try:
            logits = torch.cat([self._logits(row) for row in (self._first, self._second)])
        finally:
            trial.remove()
        return self._agree(logits, self._own)


def _is_dropout(module: Module) -> bool:
    return isinstance(module, torch.nn.Dropout | torch.nn.Identity)
