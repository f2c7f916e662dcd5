"""What every layer needs of the process and the machine."""
