"""What changes a table: steps, updates, imports and restores."""
