// Korteweg-de Vries equation and two of its generalisations: the wave speed is u, u^2 or u^3. The paper gives no start.
domain x in [-1, 1], t in [0, 1]
field u
param power = 1 in {1, 2, 3}
// The place of the dispersion in the range that the paper gives for this power.
param s = 0.5 in [0, 1]

fn by_power(a, b, c) = if(power < 1.5, a, if(power < 2.5, b, c))
let delta = (1 - s)*by_power(0.032, 0.02, 0.08)^2 + s*by_power(0.12, 0.06, 0.15)^2

u_t + by_power(u, u^2, u^3)*u_x + delta*u_xxx = 0

u = cos(pi*x) at t = 0
periodic x

method { grid = [257, 101], train_tasks = 10, validation_tasks = 4, test_tasks = 35
         depth = 1, width = 704, points = 2200, time_blocks = 120 }
