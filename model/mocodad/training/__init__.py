"""Trains a checkpoint on normal clips."""
