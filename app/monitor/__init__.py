"""Live rates and sensors."""
