// Diffusion with a bistable reaction, in six params. The source is made from the solution.
domain x in [-1, 1], y in [-1, 1]
field u
param a1 = 0.5 in [0.1, 1]
param a2 = 0.5 in [0.1, 1]
param w1 = 3 in [1, 5]
param w2 = 3 in [1, 5]
param w3 = 3 in [1, 5]
param w4 = 3 in [1, 5]
exact u = a1*tanh(w1*x)*tanh(w2*y) + a2*sin(w3*x)*sin(w4*y)

lap(u) + u*(1 - u^2) = exact

u = exact on boundary

// For `--method newton`, add `--with depth=1,width=704,points=2800`.
method { grid = [128, 128], train_tasks = 17, test_tasks = 100 }
