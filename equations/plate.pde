// The free vibration of a simply supported square plate, of stiffness D and mass rho per area.
domain x in [0, 1], y in [0, 1], t in [0, 0.1]
field u
param D = 398.222 in [300, 500]
param rho = 2700 in [2000, 4000]
exact u = sin(pi*x)*sin(pi*y)*cos(2*pi^2*sqrt(D/rho)*t)

D*lap(lap(u)) + rho*u_tt = 0

u = 0 on boundary
u_xx = 0 at x = 0
u_xx = 0 at x = 1
u_yy = 0 at y = 0
u_yy = 0 at y = 1
u = sin(pi*x)*sin(pi*y) at t = 0
u_t = 0 at t = 0

method { grid = [20, 20, 10], train_tasks = 20, test_tasks = 20, depth = 1, width = 320, points = 1600 }
