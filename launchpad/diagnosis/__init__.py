"""Failure diagnosis: finds the root cause in an attempt's evidence or in saved logs."""
