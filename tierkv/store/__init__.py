"""`KVStore`: carries out the moves that the directory hands out, in one process."""
