"""From a request to a reply: the scheduler, sequences, the reply loop and speculation."""
