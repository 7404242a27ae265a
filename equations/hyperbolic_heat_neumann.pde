// A heat equation with hyperbolic reactions, and slopes at both ends. The source is made from the solution.
domain x in [-1, 1], t in [0, 1]
field u
param g = 1 in [0.2, 3]
param k1 = 1 in [0.2, 2.5]
param k2 = 1 in [0.2, 2.5]
param k3 = 1 in [0.2, 2.5]
exact u = sin(k1*k2*pi*x)*cos(k3*pi*x)*exp(-pi*t^2)

u_t - g*u_xx + k1*sinh(u) + k2*cosh(u) + k3*tanh(u) = exact

u = exact at t = 0
u_x = exact on boundary

method { grid = [128, 128], train_tasks = 16, test_tasks = 64, depth = 1 }
