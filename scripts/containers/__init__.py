"""`make containers`: builds the image, runs the compose file's stack, checks it and removes it."""
