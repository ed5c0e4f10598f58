"""One set-up, loop, train state and run folder, for environments and logs alike."""
