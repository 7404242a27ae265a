raphson::pde! {
    struct Heat;
    domain x in [0, 1], t in [0, 1];
    field u;
    param kappa = 1;
    u_t = kapa*u_xx;
    u = sinn(pi*x) at t = 0;
    u = 0 on boundary;
}

fn main() {
    let _ = raphson::pde!(lap(u) = 0);
}
