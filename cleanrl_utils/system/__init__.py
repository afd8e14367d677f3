"""What any program needs of its machine: files, cores and memory, signals, text."""
