"""The chat, its dialogs and the list of saved chats."""
