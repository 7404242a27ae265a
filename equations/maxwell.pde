// Maxwell's equations in two media that meet at x = pi. Hz and Ey are continuous there, and Ex jumps.
// The paper's fields solve the problem only for special values. These do for all, and their waves are up to twice as short.
domain x in [0, 2*pi], y in [0, 2*pi], t in [0, 2]
split x = pi
field Ex, Ey, Hz
param eps1 = 2 in [1, 3]
param eps2 = 5 in [4, 6]
param k1 = 2 in [1, 3]
param ky = 2 in [1.5, 2.5]
let eps = if(x < pi, eps1, eps2)
let w = sqrt((k1^2 + ky^2)/eps1)
let k2 = sqrt(w^2*eps2 - ky^2)
let X = if(x < pi, cos(k1*x), cos(k1*pi)*cos(k2*(x - pi)) - eps2*k1/(eps1*k2)*sin(k1*pi)*sin(k2*(x - pi)))
exact Ex = ky*cos(w*t)*X*sin(ky*y)/(eps*w)
exact Ey = cos(w*t)*X_x*cos(ky*y)/(eps*w)
exact Hz = sin(w*t)*X*cos(ky*y)

eps*Ex_t = Hz_y
eps*Ey_t = -Hz_x
Hz_t = Ex_y - Ey_x

jump([Ey, Hz]) = 0 at x = pi
[Ex, Ey, Hz] = exact at t = 0
[Ex, Ey, Hz] = exact on boundary

method { train_tasks = 40, test_tasks = 20 }
