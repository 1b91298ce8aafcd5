"""What `serve --http` adds: Prometheus metrics and a read-only page. Imported only when it is asked for."""
