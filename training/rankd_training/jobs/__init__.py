"""What the commands do, from a config to a result. Python programs may call these too."""
