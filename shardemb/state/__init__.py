"""Moving a model's state: whole, between layouts, and to and from disk."""
