"""The ways into a running store from other processes on its machine."""
