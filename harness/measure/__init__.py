"""Measurements: arms, suites, timers, traces and the result file."""
