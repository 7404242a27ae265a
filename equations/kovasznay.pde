// Kovasznay flow: the steady wake behind a grid, an exact solution of the Navier-Stokes equations.
domain x in [0, 1], y in [0, 1]
field u, v, p
param Re = 40 in [20, 100]
let U = [u, v]
let rate = Re/2 - sqrt(Re^2/4 + 4*pi^2)
exact u = 1 - exp(rate*x)*cos(2*pi*y)
exact v = rate/(2*pi)*exp(rate*x)*sin(2*pi*y)
exact p = (1 - exp(2*rate*x))/2

dot(U, grad(U)) + grad(p) = lap(U)/Re
div(U) = 0

[u, v, p] = exact on boundary

method { train_tasks = 20, test_tasks = 20 }
