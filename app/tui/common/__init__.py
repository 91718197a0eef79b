"""What screens and widgets share, apart from keys."""
