// A tubular reactor that starts empty, with dispersion and a reaction that saturates.
domain x in [0, 1], t in [0, 1]
field c
param Da = 1 in [0.5, 2]

c_t + c_x = c_xx/10 - Da*c*exp(c/(1 + c^2))

c = 0 at t = 0
c = sin(pi*t/2)^4 at x = 0
c_x = 0 at x = 1
