"""The HTTP server: each dialect is a translation to a `Request`, and back from its events."""
