"""The parts of `python -m gradsync.launch`."""
