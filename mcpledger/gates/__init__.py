"""The gates between an entry and a call: policy, approval, permissions, drift and hooks."""
