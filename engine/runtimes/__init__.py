"""The Python environments that a worker can start from: one for each GPU runtime, and the app's own."""
