"""The CPU: for trying a space out, and for tests."""
