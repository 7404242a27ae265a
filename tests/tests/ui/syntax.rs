raphson::pde! {
    struct Heat;
    domain x in [0, 1], t in [0, 1];
    field u;
    param g = 1;
    u_t = 2g*u_xx;
    u == 0 on boundary;
    u = sin(pi*x) at t = 0;
}

fn main() {
    // The struct is still there, so this raises no further error.
    let _ = raphson::solve(&Heat { g: 2.0 });
}
