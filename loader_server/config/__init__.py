"""Reading and checking data.yaml."""
