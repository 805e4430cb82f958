"""Changes to stored cameras that do not come from their streams: by operators, and by timeouts."""
