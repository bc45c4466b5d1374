# A 6 GiB laptop GPU (RTX 3060 or 4050) and a 1.7B model.
# Point `data` at your own file. tickets.jsonl is there so that this runs as it is.
model: HuggingFaceTB/SmolLM2-1.7B

data:
  train: tickets.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route

device:
  type: cuda
  memory_limit: 5GiB         # leaves room for the desktop and the CUDA context

goal:                        # the training that you will really run
  epochs: 1

budget:
  full_trainings: auto       # a short trial of each value, and then the best in full; a number is spent
  time: 2h                   # for each run; the same command goes on with the study

space:
  batch_size: [1, 2, 4, 8]
  lora_rank: [8, 16, 32]
  lora_alpha: 2r             # the same adapter scale at every rank
  quantization: [none, nf4]  # the bf16 weights alone take 3.2 GiB
  checkpointing: [false, selective, true]
  learning_rate: {low: 1e-4, high: 2e-3, log: true}
