// A steady Allen-Cahn equation. The paper does not state it: this form is unconfirmed.
domain x in [-1, 1], y in [-1, 1]
field u
// The paper's range is open at zero, where the equation loses its derivatives.
param g = 1 in [0.01, pi]
exact u = exp(-g*(x + 0.7))*sin(pi*x)*sin(pi*y)

g*lap(u) + u*(u^2 - 1) = exact

u = exact on boundary

// For small g there are other solutions too.
guess u = sin(pi*x)*sin(pi*y)

method { labels = none, test_tasks = 32, depth = 1, width = 512 }
