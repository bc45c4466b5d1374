# An 80 GB A100 and a 7B model: is a full fine-tune worth its memory over LoRA?
# Point `data` at your own file. tickets.jsonl is there so that this runs as it is.
model: Qwen/Qwen2.5-7B

data:
  train: tickets.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route

device:
  type: cuda
  memory_limit: 78GiB

goal:                        # the training that you will really run
  epochs: 1

budget:
  full_trainings: auto       # a short trial of each value, and then the best in full; a number is spent
  time: 6h                   # for each run; the same command goes on with the study

space:
  method: [lora, full]       # full is never combined with quantization or the lora_ knobs
  batch_size: [2, 4, 8, 16]
  effective_batch_size: 32
  lora_rank: [16, 64]
  lora_alpha: 2r
  quantization: [none, nf4]
  checkpointing: [false, selective, true]
  learning_rate: {low: 5e-6, high: 5e-4, log: true}   # full wants the low end, LoRA the high
  precision: bf16
