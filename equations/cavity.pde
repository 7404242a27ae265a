// Steady flow in a square whose lid slides. The pressure is unbounded at the lid's corners, so only u and v are judged.
domain x in [0, 1], y in [0, 1]
field u, v, p
param Re = 100 in [1, 1000]
let U = [u, v]

dot(U, grad(U)) + grad(p) = lap(U)/Re
div(U) = 0

U = [1, 0] at y = 1
U = 0 on boundary where y < 1
p = 0 at x = 0.5, y = 0.5

method { judge = [u, v], tol = 1e-3, grid = [51, 51], train_tasks = 6, validation_tasks = 4, test_tasks = 19 }
