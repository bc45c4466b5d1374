"""The ways to spread one training step over devices. `Trainer` takes any one of them."""
