// Klein-Gordon equation with a cubic term, and values at both ends. The source is made from the solution.
domain x in [0, 1], t in [0, 1]
field u
param g = 1 in [0.5, 3]
param k1 = 1 in [0.5, 3]
param k2 = 5 in [1, 7]
param k3 = 1 in [0.5, 3]
exact u = k1*x*cos(k2*pi*t) + k3*(x*t)^3

u_tt - g*u_xx + u^3 = exact

u = exact at t = 0
u_t = exact at t = 0
u = exact on boundary

// For `--method newton`, add `--with depth=1`.
method { grid = [128, 128], train_tasks = 16, test_tasks = 64 }
