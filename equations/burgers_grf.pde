// Viscous Burgers equation from a smooth random start. The paper trains one model for each viscosity: `--set g=0.1`.
domain x in [0, 1], t in [0, 1]
field u
param g = 0.01
input u0(x) = sin(2*pi*x)/4 in grf(sigma = 625, tau = 5, gamma = 4)

u_t + u*u_x - g*u_xx = 0

u = u0 at t = 0
periodic x

method { grid = [101, 101], train_tasks = 50, test_tasks = 100, depth = 1 }
