"""Detects incidents from each person's poses and live scores."""
