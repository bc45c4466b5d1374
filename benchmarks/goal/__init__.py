"""How near a search comes to the best full-length training: `python -m benchmarks.goal`."""
