// Fisher's equation: a bump spreads and grows. The paper does not state the problem; this reads its source benchmark.
domain x in [0, 1], t in [0, 1]
field u
param g = 2 in [1, 5]
param rho = 1 in [-5, 5]

u_t - g*u_xx - rho*u*(1 - u) = 0

u = exp(-32*(x - 0.5)^2) at t = 0
periodic x

method { train_tasks = 50, test_tasks = 200 }
