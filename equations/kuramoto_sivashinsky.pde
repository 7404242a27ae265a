// Kuramoto-Sivashinsky equation from a random sum of waves. It is chaotic.
domain x in [0, 2*pi], t in [0, 1]
field u
param sigma = 250/16^4 in [200/16^4, 300/16^4]
input u0(x) = cos(x)*(1 + sin(x)) in fourier(terms = 5, amplitude = [-0.8, 0.8], modes = {0, 1, 2, 3, 4})

u_t + 100/16*u*u_x + 100/16^2*u_xx + sigma*u_xxxx = 0

u = u0 at t = 0
periodic x

method { grid = [129, 63], train_tasks = 100, validation_tasks = 4, test_tasks = 50
         depth = 1, width = 576, points = 2000, time_blocks = 48 }
