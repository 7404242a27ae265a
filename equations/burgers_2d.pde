// The coupled Burgers equations in a plane: a thin front crosses it along the diagonal.
domain x in [0, 1], y in [0, 1], t in [0, 1]
field u, v
param nu = 5e-4 in [1e-4, 1e-3]
let U = [u, v]
let E = (1 - tanh((4*y - 4*x - t)/(64*nu)))/8
exact [u, v] = [3/4 - E, 3/4 + E]

U_t + dot(U, grad(U)) = nu*lap(U)

U = exact at t = 0
U = exact on boundary

method { train_tasks = 20, test_tasks = 20 }
