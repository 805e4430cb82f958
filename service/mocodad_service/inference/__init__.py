"""The compute-intensive child processes: one runs the model, and one parses `/score` requests."""
