model: model
data:
  train: sums.jsonl
  eval: 0.2
budget:
  trials: 50
  train_examples: 16
  eval_examples: 6
space:
  effective_batch_size: 8
  precision: fp32
  learning_rate: 0.003
  batch_size:
  - 1
  - 2
  - 8
  checkpointing:
  - false
  - true
device:
  type: cpu
  memory_limit: 2.4MiB
search:
  finalists: 1
