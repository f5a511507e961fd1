"""Files and streams: finding them, placing them in time, and running the model over them."""
