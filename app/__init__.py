"""What the person does: commands, screens and the jobs behind them."""
