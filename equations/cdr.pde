// Convection, diffusion and a cubic reaction, from a random sum of waves.
domain x in [0, 1], t in [0, 1]
field u
param g = 0.01 in {0.005, 0.01, 0.05}
param rho1 = 3 in {0, 1, 3, 5}
param rho2 = 1 in {0, 1, 3, 5}
input u0(x) = sin(2*pi*x)/2 in fourier(terms = 5, amplitude = [0.1, 0.5], modes = {1, 2, 3, 4})

u_t + u_x - g*u_xx - rho1*u + rho2*u^2 + 5*u^3 = 0

u = u0 at t = 0
periodic x

method { grid = [129, 101], train_tasks = 40, test_tasks = 160, depth = 1, time_blocks = 8 }
