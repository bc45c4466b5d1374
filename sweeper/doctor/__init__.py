"""`sweeper doctor`: run each part of the installation, and say how to mend what fails."""
