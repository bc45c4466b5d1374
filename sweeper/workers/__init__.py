"""Worker processes: what runs inside one, and how the coordinator starts and watches it."""
