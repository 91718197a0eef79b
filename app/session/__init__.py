"""One loaded model: obtain it, choose the engine, apply its profile, and send it requests."""
