"""The pixel cache's disk tier. Nothing in its files is trusted: whatever is wrong with them costs a decode."""
