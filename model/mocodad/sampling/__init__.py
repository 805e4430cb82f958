"""Samplers, which map a window's past to a set of predicted futures."""
