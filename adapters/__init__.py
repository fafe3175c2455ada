"""One module or folder per outside system. Their private attributes are touched here and nowhere else."""
