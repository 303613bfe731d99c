"""Reads finished runs: their status, their lists with explanations, and traces of their steps."""
