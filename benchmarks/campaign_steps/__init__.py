"""The steps of benchmarks/campaign.py."""
