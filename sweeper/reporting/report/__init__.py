"""report.html and frontier.png, from a study's folder alone."""
