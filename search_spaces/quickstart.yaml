# A first sweep, small enough for two CPU cores: teach a 135M model to route support tickets.
# routes.jsonl is sample data, put together from model-written phrases.
model: HuggingFaceTB/SmolLM2-135M

data:
  train: routes.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route
  group: problem             # so that it is tested on problems that it has never seen
  eval: 0.25

device:
  memory_limit: 755MiB       # a trial that would pass it is pruned

goal:                        # the training that will really be run
  epochs: 1
  metric: exact_match

budget:
  full_trainings: auto       # a short trial of each value, and then the best in full

space:                       # a value is fixed, a list is a choice, {low, high, log} is a range
  batch_size: [2, 4]
  effective_batch_size: 4
  lora_rank: [4, 32]
  quantization: [none, nf4]
  checkpointing: [false, true]
  learning_rate: {low: 1e-4, high: 1e-3, log: true, open: true}
  precision: fp32            # the same sizes on every device
