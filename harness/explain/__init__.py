"""Says what the patches would do for a model on a card, with nothing built."""
