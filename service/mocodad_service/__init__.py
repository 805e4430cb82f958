"""The mocodad server, and the `mocodad` command."""
