// A starter problem: heat spreads along a rod that loses some of it by radiation.
// Solve it with `raphson solve FILE --plot u.png`.

domain x in [0, 1], t in [0, 0.5]
field u

// A param has a default, and may have a range for `raphson train` to learn.
param k = 0.1 in [0.05, 0.5]

// Subscripts are derivatives. Write the equation as on paper.
u_t = k*u_xx - u^4

u = sin(pi*x) at t = 0
u = 0 on boundary
