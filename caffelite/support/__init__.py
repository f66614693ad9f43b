"""What every part leans on: the log, progress bars, seeds, and the machine and launcher that we run on."""
