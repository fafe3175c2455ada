"""One module or folder per outside system. Their private attributes are touched here and nowhere else."""

import fp8sync.bridge  # noqa: F401  # it keeps the older module paths working
