"""Measures the decode speed that a deployment gets, over that without any drafts."""
