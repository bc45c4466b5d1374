"""Score a finished model row by row, beside the untrained one."""
