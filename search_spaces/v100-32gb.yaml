# A 32 GB V100 and a 7B model. It needs a CUDA 12.6 build of torch: CUDA 13 dropped this card.
# Point `data` at your own file. tickets.jsonl is there so that this runs as it is.
model: Qwen/Qwen2.5-7B

data:
  train: tickets.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route

device:
  type: cuda
  memory_limit: 30GiB

goal:                        # the training that you will really run
  epochs: 1

budget:
  full_trainings: auto       # a short trial of each value, and then the best in full; a number is spent
  time: 4h                   # for each run; the same command goes on with the study

space:
  batch_size: [1, 2, 4, 8]
  lora_rank: [8, 16, 64]
  lora_alpha: 2r
  quantization: [none, nf4]  # a V100 has no int8 tensor cores
  checkpointing: [false, selective, true]
  learning_rate: {low: 5e-5, high: 1e-3, log: true}
  precision: fp16            # a V100 has no bf16
