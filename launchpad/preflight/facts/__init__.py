"""Collects facts about a host into plain records, which the `checks` package evaluates."""
