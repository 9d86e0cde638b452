"""Adapters: each turns one way of naming blocks into the keys and the puts and loads of a `Core`."""
