"""From measurements to decisions. Nothing here runs a model."""
