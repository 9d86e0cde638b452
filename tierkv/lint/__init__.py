"""Finds the fields that keep the prompts of a log from sharing a prefix. Private: use `tierkv lint`."""
