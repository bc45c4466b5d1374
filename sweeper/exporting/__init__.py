"""`sweeper export`: a pick in the words of another trainer."""
