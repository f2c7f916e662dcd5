"""`loader-server status`: ask the servers, turn their counters into rates, judge them, and show them."""
