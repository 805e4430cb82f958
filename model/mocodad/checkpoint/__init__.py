"""The stored form of a trained model: file format, recipe and calibration."""
