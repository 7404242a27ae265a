// Viscous Burgers equation from a rough random start.
domain x in [0, 1], t in [0, 1]
field u
input u0(x) = sin(2*pi*x)/2 in grf(sigma = 25, tau = 5, gamma = 2)

u_t + u*u_x = 0.01*u_xx

u = u0 at t = 0
periodic x

method { grid = [128, 101], train_tasks = 100, test_tasks = 20 }
