"""The families that mlx-lm lacks, and what has to be corrected in those that it has."""
