//! `output` statements: what they compile to, and what is refused.

use raphson_dsl::{NoInputs, Program, ReductionKind, Support, Var, compile};

const HEAT: &str = "domain x in [0, 1], y in [0, 2], t in [0, 3]; field u; param k = 2
    u_t = k*lap(u); u = x at t = 0; dn(u) = 0 on boundary\n";

fn compile_program(text: &str) -> Program {
    compile(text).unwrap_or_else(|diagnostics| panic!("{diagnostics:?}")).program
}

#[test]
fn outputs_compile_to_reductions_and_keep_the_fingerprint() {
    let outputs = "output mean = integral(u)/integral(1) at t = 0.5
        output flux = integral(-k*dn(u)) on box where x > 0.5
        output excess = maximum(u - mean)
        output tip = u at x = 1, y = 0";
    let program = compile_program(&format!("{HEAT}{outputs}"));
    assert_eq!(program.fingerprint, compile_program(HEAT).fingerprint);
    let kinds: Vec<_> = program.reductions.iter().map(|reduction| reduction.kind).collect();
    use ReductionKind::{Integral, Maximum, Value};
    assert_eq!(kinds, [Integral, Integral, Integral, Maximum, Value]);
    assert_eq!(program.reductions[2].constraint.support, Support::BoxFaces);
    let times = program.reductions.iter().map(|reduction| {
        reduction.constraint.pin(2).unwrap().position.evaluate(|_| f64::NAN, &NoInputs, |values| values.sum::<f64>())
    });
    assert_eq!(times.collect::<Vec<_>>(), [0.5, 0.5, 3.0, 3.0, 3.0]);
}

#[test]
fn the_new_words_are_not_reserved() {
    let program = compile_program(
        "domain x in [0, 1]; field output; param maximum = 1; fn minimum(a, b) = min(a, b)
        output_xx = minimum(maximum, 2); output = 0 on boundary
        output output = maximum(output)*maximum",
    );
    assert_eq!(program.outputs[0].name, "output");
}

#[test]
fn invalid_outputs_are_rejected() {
    for (statement, expected) in [
        ("output a = u at x = 0", "varies along `y`"),
        ("output a = grad(u) at x = 0, y = 0", "expected a number"),
        ("output k = integral(u)", "already has a column `k`"),
        ("output a = integral(dn(u))", "no one normal"),
        ("output a = u at x = 2, y = 0", "outside the domain"),
        ("output a = integral(u) at t = 4", "outside the domain"),
        ("output a = integral(u) on box where x > 5", "output is taken on no point"),
        ("output a = u/integral(u) at x = 0, y = 0", "one point"),
        ("output a = diff(maximum(u), t)", "cannot be differentiated in time"),
        ("let a = maximum(u)", "belongs in an `output`"),
    ] {
        let diagnostics = compile(&format!("{HEAT}{statement}")).err().expect(statement);
        assert!(diagnostics[0].message.contains(expected), "{statement}: {diagnostics:?}");
    }
}

#[test]
fn a_tape_is_differentiated_in_the_params() {
    let program = compile_program(&format!("{HEAT}param c = 1; output a = k^3*sin(c)"));
    let tape = program.outputs[0].tape.differentiate(1, &[Var::Param(0), Var::Param(1), Var::Coordinate(0)]);
    let read_param = |var| if var == Var::Param(0) { 2.0 } else { 0.5 };
    let derivatives: Vec<_> = tape.evaluate(read_param, &NoInputs, |values| values.collect());
    assert_eq!(derivatives, [12.0 * 0.5_f64.sin(), 8.0 * 0.5_f64.cos(), 0.0]);
}
