"""One command that proves a card: `python -m benchmarks.card`."""
