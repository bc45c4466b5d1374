"""Log studies and trainings to MLflow, and serve its UI."""
