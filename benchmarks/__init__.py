"""The workloads that Nautilus is timed on, beside its peers."""
