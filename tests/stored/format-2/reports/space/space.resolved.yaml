name: space
seed: 0
trust_remote_code: false
model: /study/model
data: {train: /study/sums.jsonl, eval: 0.2, split: train, chat: false, max_length: 512, encoding: utf-8}
device: {type: cpu, memory_limit: 2516582}
budget: {trials: 50, train_examples: 16, eval_examples: 6}
search: {sampler: tpe, predict_memory: true, share_training: true, stop_early: true, finalists: 1}
space:
  batch_size: [1, 2, 8]
  effective_batch_size: 8
  method: lora
  lora_rank: 16
  lora_alpha: 32
  lora_dropout: 0
  lora_targets: all-linear
  lora_init: default
  quantization: none
  checkpointing: [false, true]
  learning_rate: 0.003
  schedule: linear
  warmup: 0.05
  weight_decay: 0
  max_grad_norm: 1
  optimizer: adamw
  precision: fp32
  attention: auto
  kernels: auto
  padding_free: true
