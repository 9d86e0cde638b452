"""One cache for the processes of a machine. They map its memory, and the socket carries only keys and places."""
