// A nonlinear Helmholtz equation, whose waves shorten away from the origin. The source is made from the solution.
domain x in [0, 1.5], y in [0, 1.5]
field u
param a1 = 2 in [1, 3]
param a2 = 2 in [1, 3]
exact u = 4*cos(a1*pi*x^2)*cos(a2*pi*y^2)

lap(u) - 100*u + 10*cosh(u) = exact

u = exact on boundary

method { grid = [128, 128], train_tasks = 20, test_tasks = 60, depth = 1, width = 640, points = 3200 }
