"""The parts that layers are made of. Each holds its weights and state, and runs both decode and prefill."""
