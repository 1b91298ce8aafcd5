"""What every layer shares: errors, limits, fields, settings, ids, threads and retries."""
