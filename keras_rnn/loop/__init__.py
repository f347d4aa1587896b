"""The loop of `fit`, `evaluate` and `predict`, which our models and the Trainer share."""
