"""The gateway before vLLM: requests go to its own routes, with a salt and pins added."""
