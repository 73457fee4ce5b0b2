"""Keeps the work of Hugging Face's Trainer and of Lightning through restarts, with no edit of the script."""
