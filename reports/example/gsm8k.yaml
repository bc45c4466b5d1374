# The study in this folder, run on two CPU cores. gsm8k.jsonl is the test split of GSM8K
# (github.com/openai/grade-school-math, MIT licence), and is not included.
# The untrained model's eval loss is 1.4183.
model: HuggingFaceTB/SmolLM2-135M
data:
  train: gsm8k.jsonl
  prompt_template: "Question: {question}\nAnswer:\n"
  completion: answer
device:
  memory_limit: 700MiB
budget:
  trials: 20
  train_examples: 16
  eval_examples: 8
space:
  batch_size: [1, 2, 4]
  effective_batch_size: 4
  lora_rank: [8, 32]
  quantization: [none, int8, nf4]
  checkpointing: [false, true]
  learning_rate: {low: 3e-4, high: 3e-3, log: true}
search:
  predict_memory: false      # so that oversized trials really run out of memory
