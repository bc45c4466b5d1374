"""`sweeper run`. Start with `run.py`, and then `loop.py`."""
