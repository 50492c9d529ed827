"""The sharded optimizer. `optimizer.py` has the public class."""
