"""Measure which fine-tuning settings are fastest, smallest and best on your device."""
