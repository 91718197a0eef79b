"""The child process that holds a model, its client, and the messages between them."""
