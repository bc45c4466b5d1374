"""Predict peak memory by running the trainer's own probe on tensors that hold no data."""
