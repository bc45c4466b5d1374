model: model
data: {train: sums.jsonl, eval: 0.2}
device: {type: cpu, memory_limit: 8MiB}
budget: {train_examples: 16}
space: {effective_batch_size: 8, precision: fp32, lora_rank: 1, lora_targets: v_proj, learning_rate: [0.003, 0.01]}
