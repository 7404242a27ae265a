// Viscous Burgers equation. A sine steepens into a front at x = 0, about 4*g wide.
domain x in [-1, 1], t in [0, 1]
field u
param g = 0.01 in [0.001, 0.05]

u_t + u*u_x - g*u_xx = 0

u = -sin(pi*x) at t = 0
periodic x

// The test grid and the number of test tasks in the Newton-PINet paper.
method { grid = [129, 51], test_tasks = 34 }
