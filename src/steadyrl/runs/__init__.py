"""Run directories: their files, how to read them, and which code they may execute."""
