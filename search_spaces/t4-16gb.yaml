# A 16 GB T4 (Colab's free GPU) and a 3B model.
# Point `data` at your own file. tickets.jsonl is there so that this runs as it is.
model: Qwen/Qwen2.5-3B

data:
  train: tickets.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route

device:
  type: cuda
  memory_limit: 14GiB        # the card has 14.7 GiB, and the CUDA context is outside the limit

goal:                        # the training that you will really run
  epochs: 1

budget:
  full_trainings: auto       # a short trial of each value, and then the best in full; a number is spent
  time: 3h                   # for each run; the same command goes on with the study

space:
  batch_size: [1, 2, 4, 8]
  lora_rank: [8, 16, 32]
  lora_alpha: 2r
  quantization: [none, int8, nf4]
  checkpointing: [false, true]
  learning_rate: {low: 1e-4, high: 1e-3, log: true}
  precision: fp16            # a T4 has no bf16; the loss is scaled for you
