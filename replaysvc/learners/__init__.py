"""Transitions, rollouts and returns, built on tables and writers."""
