//! The structs and code that the macros generate.

use raphson::{Pde, Problem};

use crate::support::assert_error_contains;

raphson::pde! {
    /// Documented, with names that Rust treats specially.
    pub struct SpecialNames;
    domain x in [0, 1];
    field u;
    /// A comment of this kind is skipped too.
    param Re = 2, type = 3, λ = -1.5, free;
    method { tol = 1e-9 }
    input f(x) = x;
    u_xx = Re*type*λ*f + free;
    u = 0 on boundary;
}

#[test]
fn struct_has_a_field_per_param() {
    let task = SpecialNames::default();
    assert_eq!([task.Re, task.r#type, task.λ], [2.0, 3.0, -1.5]);
    assert!(task.free.is_nan());
    assert_error_contains(raphson::solve(&task), "`free` has no value");
}

#[test]
fn generated_code_reads_the_tasks_inputs() {
    let task = SpecialNames { free: 1.0, ..SpecialNames::default() }.task();
    let task = task.with_text("f", "1/9").unwrap().with("free", 3.0).unwrap();
    let value = raphson::solve(&task).unwrap().value("u", &[0.5]).unwrap();
    assert!((value + 0.25).abs() < 1e-12, "{value}");
}

#[test]
fn macro_and_interpreter_give_identical_bits() {
    let parsed = Problem::parse(include_str!("../../../equations/burgers.pde")).unwrap();
    let solve_at_point = |task| raphson::solve(&task).unwrap().value("u", &[0.1, 0.9]).unwrap();
    assert_eq!(solve_at_point(raphson_equations::Burgers::default().task()), solve_at_point(parsed.task()));
}
