"""`mocodad bench`: measures how many cameras a machine can serve."""
