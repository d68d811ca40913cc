"""The built-in models, and the adapter for users' own."""
