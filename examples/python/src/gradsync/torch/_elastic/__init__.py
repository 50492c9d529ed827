"""What `min_ranks` adds to a wrapper: it outlives a lost rank, and takes ranks in."""
