"""One module or package for each screen. None imports the app or its shell."""
