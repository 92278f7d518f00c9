"""Newton's method on the free variables, for problems on which SMO converges slowly.

Where the kernel has low numerical rank and C is large, or the features are unscaled, SMO needs
millions of iterations. But few variables are then free, so a Newton step on those is cheap.

`schedule` decides when a problem starts a *phase* of Newton steps, by the comparison in
`selection`. `phase` runs it, one working set after another. `proximal` is the method itself, and
`systems` its linear algebra. The time estimates are in `gpusmo.backend.cost_model`.

Kernel values, products and solves are on the device, in `requests`. The line search and the
projection, which are many small operations on vectors, are on the host, so a Newton step
synchronises with the device twice. `lockstep` batches those launches and synchronisations over all
phases that start together.
"""

from gpusmo.solver.newton.schedule import NewtonSchedule, PhaseStart

__all__ = ["NewtonSchedule", "PhaseStart"]
