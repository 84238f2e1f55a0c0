"""Each worker's life: its start, time-outs, restarts and close."""
