"""Prometheus metrics and notifications for unattended runs."""
