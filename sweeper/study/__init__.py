"""What is stored: a study's folder, its trials and frontier, picks, and a training's state."""
