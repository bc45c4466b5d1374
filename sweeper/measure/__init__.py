"""A configuration's memory and speed: probed, timed, or predicted."""
