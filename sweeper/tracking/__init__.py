"""MLflow: one parent run per study, and one child run per trial."""
