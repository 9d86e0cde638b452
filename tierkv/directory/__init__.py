"""Bookkeeping: which block is in which tier, and what leaves next.

Nothing here holds KV, does I/O, starts a thread or takes a lock. A driver carries out the moves that it hands
out, and says when they end.
"""
