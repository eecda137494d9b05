"""What every adapter shares: the handle, the record of a library, and the checks of a release and of a step."""
