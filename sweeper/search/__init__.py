"""The coordinator: it owns the study, and asks, runs, records and tells."""
