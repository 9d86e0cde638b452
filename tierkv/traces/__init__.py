"""Reads logs of prompts and traces of requests, for the lint and the planner."""
