"""Tells a user who is away what has happened. A manager or worker imports it only if NOTIFY is set."""
