// Every operation of the language, on fields, for the suite that compares evaluators.
domain x in [0, 1], t in [0, 1]
field a, b, c, d, e, f
complex field h
param g = 0.7
input k(s) = s^3 + sin(s)

a_t = sin(a)*cos(b*x) + tan(c/3) + asin(d/4) - acos(a*b/9) + atan(e) - 1/(2 + f^2) + a_xx
b_t = sinh(a) - cosh(b)*tanh(c*g) + sech(d) + exp(-e*t) + erf(f - a) + diff(k(b)*b_x, x)
c_t = ln(2 + a^2) + sqrt(1 + b^2) + abs(c)*sign(d) + (3 + a)^(b/2) + 2^c + (3 + d)^-3 + (3 + e)^1.5 + c_xx
d_t = atan2(a, 3 + b) + min(a, b, g) + max(c*x, d) + if(a < b and 0 <= c < 1 or d >= 1, a*b, -c) + d_xx
e_t = diff(sin(a*e), x, 3)/g - e_xx*pi + diff(tanh(e)/(3 + f), x)
f_t = -(a - b)*-(c + -d) + 3*f*2*f_xx + re(h)*im(conj(h))
i*h_t = h_xx + abs(h)^2*h + exp(i*h) + sqrt(4 + h)/(5 - h) + cos(h)*ln(6 + h) + sinh(h/2)^2 + tanh(h/4)

[a, b, c, d, e, f, h] = 0 at t = 0
periodic x
