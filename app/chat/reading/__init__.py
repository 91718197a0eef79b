"""From the files, folders and patterns that a user names to attachments."""
