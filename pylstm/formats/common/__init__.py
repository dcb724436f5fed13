"""Types and utilities that all readers and writers share."""
