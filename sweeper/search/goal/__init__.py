"""The search for the settings that do best at the end of the goal's training."""
