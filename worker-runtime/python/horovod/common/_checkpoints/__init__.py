"""Saves a state's commits in a store, and resumes from them."""
