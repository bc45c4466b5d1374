"""One training of one recipe, as a trial and as `sweeper train` run it."""
