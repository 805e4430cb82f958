"""Delivers events to webhooks, MQTT and phones: at least once, in order, never delaying scores."""
