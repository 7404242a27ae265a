// A heat equation with a saturating sink. The paper does not state it: this form is unconfirmed.
domain x in [-1, 1], t in [0, 1]
field u
param g = 2 in [1, pi]
param k = 2 in [1, pi]
exact u = k*sin(pi*x)*exp(-pi*k*x^2)*exp(-pi*t^2)

u_t - g*u_xx + k*tanh(u) = exact

u = exact at t = 0
u = exact on boundary

method { labels = none, test_tasks = 64, depth = 1 }
