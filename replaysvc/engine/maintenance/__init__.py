"""A table's file work: syncing, sealing, deleting, quarantine, and recovery at a start."""
