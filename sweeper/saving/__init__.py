"""From trained weights to a model's folder: its files, samples, scores and GGUF copies."""
