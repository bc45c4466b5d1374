"""`sweeper train`: the final training. It runs in the command's own process, or several."""
