"""Runs the loop of `fit`, `evaluate` and `predict`, for our models and for the Trainer."""
