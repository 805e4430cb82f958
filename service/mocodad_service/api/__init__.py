"""The HTTP and websocket routes, their schemas, and authentication."""
