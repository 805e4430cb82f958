"""Synthetic training data: recorded and procedural 3D motions, projected by random cameras."""
