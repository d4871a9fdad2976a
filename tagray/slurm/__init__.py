"""Ray on SLURM: one batch job per Ray node, with no ssh and no root."""

import tagray.sweep  # noqa: F401  Switches off Ray's usage reports, also for `ray up` itself.
