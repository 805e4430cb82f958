"""Persistence in Redis, and the embedded server that runs when no Redis URL is set."""
