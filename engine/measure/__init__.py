"""What a worker measures: probes, profiles, timings and bandwidth."""
