"""The `harness` command. Each module registers the commands of one job."""
