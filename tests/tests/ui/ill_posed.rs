raphson::pde! {
    struct Wave;
    domain x in [0, 1], t in [0, 1];
    field u;
    u_tt = u_xx;
    u = sin(pi*x) at t = 0;
    u = 0 on boundary;
}

raphson::pde! {
    struct Decay;
    domain t in [0, 1];
    field y;
    exact y = exp(t);
    y_t = -y;
    y = 1 at t = 0;
}

fn main() {}
