"""Tells a user who is away what has happened. Nothing here is imported unless NOTIFY is set."""
