"""Reading video: its files, its time, and only as many of its frames as are needed."""
