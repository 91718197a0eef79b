"""What each family of clients sends, and what it expects in return."""
