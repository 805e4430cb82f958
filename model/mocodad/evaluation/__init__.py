"""Metrics that compare scores and incidents with labels."""
