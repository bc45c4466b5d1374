"""The one trainer. It runs in workers, and knows nothing of studies."""
