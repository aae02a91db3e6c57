"""A job of several processes: starting them, agreeing, watching peers, feeding each its rows."""
