"""A branch and an evidence pack for one pull request to upstream."""
