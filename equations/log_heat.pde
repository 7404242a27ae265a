// A heat equation with logarithmic and exponential reactions. The source is made from the solution.
domain x in [-1, 1], t in [0, 1]
field u
param g = 1 in [0.5, 5]
param k1 = 1 in [0.5, 5]
param k2 = 1 in [0.5, 2]
param k3 = 1 in [0.5, 5]
param k4 = 1 in [0.5, 2]
exact u = (sin(k2*pi*x) + 1.5)*exp(-k4*pi*x^2)*exp(-pi*t^2)

u_t - g*u_xx + k1*u*log(k2*u) + k3*exp(k4*u) = exact

u = exact at t = 0
u = exact on boundary

method { grid = [128, 128], train_tasks = 16, test_tasks = 64, depth = 1 }
