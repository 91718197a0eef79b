"""Timed runs, outside load and telemetry, which the tuner and the rates sweep share."""
