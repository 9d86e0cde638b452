"""Compressed, checksummed records in LMDB files. The format is described in docs/disk-format.md."""
