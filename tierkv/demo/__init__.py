"""What `tierkv demo` asks, and of what."""
