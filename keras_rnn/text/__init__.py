"""Trains, stores and samples the command line's character model. Nothing here is public API."""
