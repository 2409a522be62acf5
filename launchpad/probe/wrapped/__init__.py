"""The probe in a wrapped command, in which any Python process may become a rank."""
