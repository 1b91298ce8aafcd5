"""What reads a table: draws, reads by position and backups."""
