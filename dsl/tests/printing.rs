//! What `explain` and the code printers write, and the identity of a problem.

use raphson_dsl::{Linearisation, Notation, compile, emit};

fn explain_lines(text: &str, notation: Notation, linearisation: Linearisation) -> Vec<String> {
    let page = compile(text).unwrap().explain(text, notation, linearisation);
    page.lines().filter(|line| line.starts_with(' ')).map(|line| line.trim().to_owned()).collect()
}

const BURGERS: &str = "u_t + u*u_x - g*u_xx = 0";

#[test]
fn newton_and_picard_rows_as_text() {
    let newton = explain_lines(BURGERS, Notation::Text, Linearisation::Newton);
    assert_eq!(newton, ["R1 = u_t + u*u_x - g*u_xx", "u_x*δu + δu_t + u*δu_x - g*δu_xx = -R1"]);
    assert_eq!(explain_lines(BURGERS, Notation::Text, Linearisation::Picard)[1], "δu_t + u*δu_x - g*δu_xx = -R1");
    assert_eq!(explain_lines("u_xx = u^3 + exp(u)", Notation::Text, Linearisation::Picard)[1], "-u^2*δu + δu_xx = -R1");
}

#[test]
fn brackets_keep_the_meaning() {
    let residual = |text| explain_lines(text, Notation::Text, Linearisation::Newton).remove(0);
    assert_eq!(residual("u_x/(a*b) - (a - b)*(-u)^3 = (a + b)/2"), "R1 = u_x/(a*b) - (a - b)*(-u)^3 - (a + b)/2");
    assert_eq!(residual("(u_x^a)^b = a^(b + 1)"), "R1 = (u_x^a)^b - a^(b + 1)");
}

#[test]
fn latex() {
    let lines = explain_lines("u_t = nu*u_xx/rho_c + sqrt(u)", Notation::Latex, Linearisation::Newton);
    assert_eq!(lines[0], r"& R_{1} = u_{t} - \left(\frac{\nu\,u_{xx}}{\rho_{c}} + \sqrt{u}\right) \\");
}

#[test]
fn shared_terms_are_computed_once() {
    let steps = |text| compile(text).unwrap().program.equations().tape.steps.len();
    assert_eq!(steps(BURGERS), 11);
    let code = emit::cuda(&compile("u_xx = exp(u)*sin(x) + 1/exp(u)").unwrap().program);
    assert_eq!((code.matches("exp(v_u)").count(), code.matches("sin(").count()), (1, 1));
}

#[test]
fn users_text_never_becomes_code() {
    let text = "# */ #error MARK \\\nunsafe_t = NULL*unsafe_xx + ν + nu + self + a__b // MARK\n";
    let program = compile(text).unwrap().program;
    for code in [emit::rust(&program), emit::cuda(&program)] {
        assert!(code.is_ascii() && !code.contains("MARK") && !code.contains("a__b"), "{code}");
        assert!(code.contains("v_NULL") && code.contains("v_nu") && code.contains("_nu,"), "{code}");
    }
}

const FAMILY: &str =
    "domain x in [0, 1]; field u; param g = 1 in [1, 2]; let s = sin(x); u_xx = g*s; u = 0 on boundary";

/// Stored models hold this value, so it may never change.
#[test]
fn the_fingerprint_is_fixed() {
    assert_eq!(
        compile(FAMILY).unwrap().program.fingerprint,
        "041c3fbba84bf73577fb5ae762238240a14b4680437d9d662674054c3371afb2"
    );
}

#[test]
fn the_fingerprint_follows_the_problem_not_its_layout() {
    let fingerprint = |text: &str| compile(text).unwrap().program.fingerprint;
    let same = "u = 0.0 on boundary # ends\nu_xx = (g * s)\nlet s = sin(x)\nparam g = 3\nfield u\ndomain x in [0, 1.]\nmethod { tol = 0.1 }";
    assert_eq!(fingerprint(same), fingerprint(FAMILY));
    for (old, new) in
        [("g*s", "g*s*u"), ("sin", "cos"), ("[0, 1]", "[0, 2]"), ("u = 0", "u = 1"), ("u = 0", "dn(u) + u = 0")]
    {
        assert_ne!(fingerprint(&FAMILY.replace(old, new)), fingerprint(FAMILY), "{new}");
    }
}

#[test]
fn weak_form_moves_second_derivatives_into_the_flux() {
    let text = "domain x in [0, 1]; field u; diff(u^2*u_x, x) = sin(x); u = 1 on boundary";
    let lines = explain_lines(text, Notation::Text, Linearisation::Newton);
    let weak_form: Vec<_> = lines.iter().skip_while(|line| !line.starts_with("S1")).collect();
    assert_eq!(weak_form, ["S1 = -sin(x)", "F1.x = -u^2*u_x", "δF1.x = -2*u*u_x*δu - u^2*δu_x"]);
}
