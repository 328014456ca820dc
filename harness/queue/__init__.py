"""The queue of pull requests for the GPU runner, and their verdicts."""
