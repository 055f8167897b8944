"""What a model was shown and given."""
