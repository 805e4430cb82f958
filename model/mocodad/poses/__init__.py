"""Pose processing, from a tracker's output to the network's input windows."""
