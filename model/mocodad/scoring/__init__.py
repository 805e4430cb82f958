"""Computes window, actor and frame scores from windows of poses."""
