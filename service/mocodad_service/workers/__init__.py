"""`serve --workers N`: engine processes behind the server's one port."""
