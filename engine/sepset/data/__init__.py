"""Domains, evidence, frames and label encoding."""
