"""Load a model, adapt it, and compute a batch's loss with it."""
