"""A declarative pipeline for bringing up mixture-of-experts models."""
