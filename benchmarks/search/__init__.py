"""Wall time to 95% of a grid's hypervolume: sweeper against a hand-written Optuna script."""
