"""The contracts: requests, messages, events, and what a backend has to provide."""
