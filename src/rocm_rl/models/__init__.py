"""What each model family is made of. Nothing here imports torch."""
