"""Decides which candidates pass and which one wins: validation, cross-tests and the judge."""
