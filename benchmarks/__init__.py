"""Speed measurements. Each script runs by itself; the other modules are what they share."""
