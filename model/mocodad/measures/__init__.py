"""Anomaly measures: pure functions from windows and predicted futures to scores."""
