"""Messages, records, errors and limits that clients, the engine and the store share."""
