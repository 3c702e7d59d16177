"""Prompts -> graded groups of samples, on one event loop."""
