name: space
seed: 0
trust_remote_code: false
model: /study/model
data: {train: /study/sums.jsonl, eval: 0.2, split: train, chat: false, max_length: 512, encoding: utf-8}
device: {type: cpu, memory_limit: 8388608}
budget: {trials: 24, train_examples: 16, eval_examples: 64}
search: {sampler: tpe, predict_memory: true, share_training: true, stop_early: true, finalists: 0}
space:
  batch_size: 4
  effective_batch_size: 8
  method: lora
  lora_rank: 1
  lora_alpha: 32
  lora_dropout: 0
  lora_targets: v_proj
  lora_init: default
  quantization: none
  checkpointing: false
  learning_rate: [0.003, 0.01]
  schedule: linear
  warmup: 0.05
  weight_decay: 0
  max_grad_norm: 1
  optimizer: adamw
  precision: fp32
  attention: auto
  kernels: auto
  padding_free: true
