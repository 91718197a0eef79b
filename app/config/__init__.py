"""The config file, the preferences and the knobs."""
