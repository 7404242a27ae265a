// Diffusion with a quadratic reaction, and a kink at the origin. The paper does not state it: this form is unconfirmed.
domain x in [-1, 1], y in [-1, 1]
field u
param g = 2 in [1, pi]
param k = 2 in [1, pi]
exact u = k*sin(pi*x)*sin(pi*y)*exp(-g*sqrt(k*x^2 + y^2))

g*lap(u) + k*u^2 = exact

u = exact on boundary

method { labels = none, test_tasks = 64 }
