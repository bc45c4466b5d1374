"""`sweeper plan`: what fits, before anything runs."""
