model: model
data: {train: sums.jsonl, eval: 0.2}
device: {type: cpu, memory_limit: 8MiB}
goal: {epochs: 4}
budget: {full_trainings: 2}
space: {effective_batch_size: 8, precision: fp32, lora_rank: 1, lora_targets: v_proj, learning_rate: [0.003, 0.01]}
