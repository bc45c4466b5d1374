"""The sizes of some well-known models, for benchmarks on random weights, which need no network."""

from typing import Any

_LLAMA_3 = dict(
    model_type="llama",
    vocab_size=128256,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    dtype="bfloat16",
)
SHAPES: dict[str, dict[str, Any]] = {
    # Llama-3.2-1B and Llama-3.1-8B
    "1b": _LLAMA_3
    | dict(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True
    ),
    "8b": _LLAMA_3 | dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    # The general path: SmolLM3's architecture at SmolLM2-135M's size, with Qwen's vocabulary.
    "general": dict(model_type="smollm3", vocab_size=151936, hidden_size=576, pad_token_id=0)
    | dict(intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9)
    | dict(num_key_value_heads=3),
    # Small enough to rehearse a benchmark on a CPU.
    "tiny": _LLAMA_3
    | dict(hidden_size=256, intermediate_size=256, num_hidden_layers=2, vocab_size=8192),
}
