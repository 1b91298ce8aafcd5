"""One module for each system under test. Each runs in a worker process, in that system's environment."""
