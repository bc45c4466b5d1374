# A first sweep, small enough for two CPU cores: teach a 135M model to route support tickets.
# tickets.jsonl is model-written sample data.
model: HuggingFaceTB/SmolLM2-135M

data:
  train: tickets.jsonl
  prompt_template: "Ticket: {message}\nRoute:"
  completion: route
  eval: 0.2

device:
  memory_limit: 700MiB       # tight on purpose, so that some trials run out of memory

goal:                        # the training that will really be run
  epochs: 1
  metric: eval_loss

budget:
  full_trainings: 4          # the whole search's work. 2 is enough for a file of real size
  eval_examples: 12

space:                       # a value is fixed, a list is a choice, {low, high, log} is a range
  batch_size: [4, 8]
  effective_batch_size: 8
  lora_rank: [4, 16]
  quantization: [none, nf4]
  checkpointing: [false, true]
  learning_rate: {low: 3e-4, high: 3e-3, log: true}
  precision: fp32            # the same sizes on every device
