"""The kinds of training. Each says what its loss is, and what that is divided by."""
