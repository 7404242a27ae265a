//! Each invalid problem is rejected with a message that names the cause, at the expected span.

use raphson_dsl::{Diagnostic, compile};

const ROD: &str = "domain x in [0, 1], t in [0, 1]; field u; u = 0 on boundary; u = x at t = 0\n";
const LINE: &str = "domain x in [0, 1]; field u\n";
const SQUARE: &str = "domain x in [0, 1], y in [0, 1]; field u\n";

fn compile_errors(text: &str) -> Vec<Diagnostic> {
    compile(text).err().unwrap_or_else(|| panic!("accepted: {text}"))
}

/// `marked` has the expected span between « and ».
#[track_caller]
fn assert_rejected(header: &str, marked: &str, expected_message: &str) {
    let text = format!("{header}{}", marked.replace(['«', '»'], ""));
    let diagnostic = &compile_errors(&text)[0];
    let rendered = diagnostic.render(&text, "test.pde");
    assert!(rendered.contains(expected_message), "expected `{expected_message}` in\n{rendered}");
    assert_eq!(Some(&text[diagnostic.span.range()]), marked.split(['«', '»']).nth(1), "{rendered}");
}

#[track_caller]
fn assert_accepted(header: &str, text: &str) {
    let text = format!("{header}{text}");
    if let Err(diagnostics) = compile(&text) {
        panic!("{}", raphson_dsl::render_all(&diagnostics, &text, "test.pde"));
    }
}

#[test]
fn suggested_fixes_compile() {
    for invalid in [
        "u_t = 2u_xx",
        "u_t = 2 (u_xx)",
        "u_t == u_xx",
        "u_t − u_xx = 0",
        "u_t = u_xx + u²",
        "u_t = uxx",
        "u_t = u_{xx}",
        "u_t - u_xx",
        "u_t = sinn(x) + u_xx",
        "u_t = (u_xx",
        "u_t = x(1 + u_xx)",
        "u_t = u_xx; parm g = 1",
        "u_t = u_xx; method { toll = 1e-3 }",
        "u_t = u_xx*Pi",
    ] {
        let mut text = format!("{ROD}{invalid}");
        let (span, fix) = compile_errors(&text).remove(0).fix.unwrap_or_else(|| panic!("no fix for {invalid}"));
        text.replace_range(span.range(), &fix);
        assert_accepted("", &text);
    }
}

#[test]
fn reports_multiple_errors_without_duplicates() {
    assert_eq!(compile_errors(&format!("{ROD}u_t = 2x\nu = 1 at x = \nlet = 3")).len(), 2);
    let messages: Vec<_> = compile_errors(&format!("{ROD}let a = b\nlet c = a + 1\nu_t = c*u_xx\nu = d at x = 0.5"))
        .into_iter()
        .map(|m| m.message)
        .collect();
    assert_eq!(messages, ["`b` is not declared", "`d` is not declared"]);
}

#[test]
fn rejects_invalid_names() {
    assert_rejected(ROD, "u_t = «g»*u_xx", "`g` is not declared");
    assert_rejected(ROD, "u_t = «u_yy»", "`y` is not a coordinate");
    assert_rejected(ROD, "u_t = u_xx; param «u_x» = 1", "also reads as a derivative");
    assert_rejected(ROD, "u_t = u_xx; param ﬁ = 1; let «fi» = 2", "declared twice");
    assert_rejected(ROD, "u_t = «i»*u_xx", "`complex field`");
    assert_rejected(ROD, "u_t = u_xx; «u»(0) = 1", "at x = 0");
    assert_rejected(ROD, "let «a» = f(1); fn f(s) = a + s; u_t = a*u_xx", "a -> f -> a");
    assert_rejected(ROD, "u_t = u_xx; fn f(s) = «q»*s", "`q` is not declared");
    assert_accepted(ROD, "param ν = 1; param k = 2; param k_x = 3; let rho_c = k_x; u_t = ν*rho_c*u_xx");
}

#[test]
fn rejects_invalid_shapes_and_locations() {
    assert_rejected(SQUARE, "«grad(u) = 1»", "does not match");
    assert_rejected(SQUARE, "«div(u)» = 1", "does not apply to a number");
    assert_rejected(LINE, "«u_xx = 1/0»", "not a finite number");
    assert_rejected(ROD, "u_t = u_xx; u = 0 at «x = 2»", "outside the domain");
    assert_rejected(ROD, "u_t = u_xx; u = 0 at «t = 0.5»", "at its start");
    assert_rejected(ROD, "u_t = u_xx; «u = 0 on boundary where x > 2»", "holds on no point");
    assert_rejected(ROD, "u_t = u_xx; «dn(u) = 0 at x = 0.5»", "no outward normal");
    assert_rejected(ROD, "u_t = u_xx; «jump(u) = 0 at x = 0.5»", "at a split");
    assert_rejected(ROD, "u_t = u_xx; «x = 1»", "says nothing about the fields");
    assert_rejected(SQUARE, "region «r»: x > 2; lap(u) = 1; u = 0 on boundary", "leave nothing");
    assert_rejected("", "domain «x in [1, 0»]; field u; u = 1", "no interval");
    assert_rejected("", "«lap»(u) = 0", "needs a domain");
}

#[test]
fn rejects_derivatives_across_jumps_and_polar_operators() {
    let ends = "; u = 0 on boundary";
    assert_rejected(LINE, &format!("«diff(if(x < 0.4, 1, 2)*u_x, x)» = 1{ends}"), "split x = 0.4");
    assert_rejected(LINE, &format!("u_xx = «diff(abs(x - 0.5), x, 2)»{ends}"), "across a jump");
    assert_rejected(LINE, &format!("let k = max(x, 0.5); u_xx = «k_xx»{ends}"), "across a jump");
    assert_rejected(LINE, &format!("«diff(sign(u)*u_x, x)» = 1{ends}"), "moves with the solution");
    assert_rejected(LINE, &format!("input k(x) = «if(x < 0.5, 1, 2)»; diff(k*u_x, x) = 1{ends}"), "across a jump");
    for hidden in [
        "(x - 0.3)/abs(x - 0.3)",
        "2*abs(x - 0.3)/(x - 0.3)",
        "(x - 0.3)/sqrt((x - 0.3)^2)",
        "if(abs(x - 0.43) < 1e-7, 1, 2)",
    ] {
        assert_rejected(LINE, &format!("«diff((3 + {hidden})*u_x, x)» = 0{ends}"), "across a jump");
    }
    assert_rejected(LINE, "«u_xx = exact»; u = exact on boundary; exact u = abs(x - 0.5)", "across a jump");
    assert_rejected("domain r in [1, 2]; field u\n", &format!("«lap»(u) = 1{ends}"), "u_rr + u_r/r");
    assert_accepted(
        LINE,
        &format!("diff(abs(u_x)*u_x + u_x, x) = diff(abs(x + 1), x, 2) + diff(abs(x - 0.5), x){ends}"),
    );
}

#[test]
fn rejects_too_few_conditions() {
    let strip = "domain x in [0, 1], t in [0, 1]; field u; u = x at t = 0\n";
    assert_rejected(strip, "«u_t + u_x = 0»; u = 1 at x = 1", "the face x = 0 needs");
    assert_rejected(strip, "«u_t = u_xx»; u = 0 at x = 0; u_x = 1 at x = 0", "the face x = 1 needs");
    assert_rejected(SQUARE, "«u_x + u_y = 0»; u = x at y = 0", "the face x = 0");
    assert_rejected(LINE, "«u_xx = 1»; u = 0 at x = 0; u = 0 at x = 0", "the face x = 1");
    assert_rejected(LINE, "«u_xx = 1»; u = 0 at x = 0", "the face x = 1");
    assert_rejected(LINE, "«u_xxxx = 1»; u = 0 on boundary", "2 of 4");
    assert_rejected(SQUARE, "«lap(u) = 1»; u = 0 at x = 0; u = 0 at x = 1; u = 0 at y = 1", "the face y = 0");
    assert_rejected(SQUARE, "«lap(u) = 1»; u = 0 on boundary where x < 0.5 or y > 0", "the face y = 0");
    assert_rejected(SQUARE, "region hole: (x - 0.5)^2 + (y - 0.5)^2 > 0.04; «lap(u) = 1»; u = 0 on box", "`hole`");
    assert_rejected(LINE, "split x = 0.5; «u_xx = 1»; u = 0 on boundary; jump(u) = 0 at x = 0.5", "the split x = 0.5");
    assert_rejected(ROD, "«u_tt = u_xx»", "`u_t` is missing");
    assert_rejected("domain x in [0, 1], t in [0, 1]; field u\n", "«u_t + u_x = 0»; u = x at t = 0", "the face x = 0");
    assert_rejected("domain t in [0, 1]; field u, v\n", "u_t = v; «v_t = u»; u = 1 at t = 0", "`v` is missing");
    assert_rejected("", "domain x in [0, 1]; field u, «v»; u_x = 1; u = 0 at x = 0", "more fields than equations");
}

#[test]
fn accepts_enough_conditions() {
    assert_accepted(SQUARE, "u_x + u_y = 0; u = x at y = 1; u = y at x = 1");
    assert_accepted(LINE, "u_xx = 1; u = 0 at x = 0.3; u_x = 0 at x = 0.3");
    assert_accepted(LINE, "u_xx + u_x/x = 1; u = 0 at x = 1");
    assert_accepted(LINE, "u_xx = 1; u_x = 0 at x = 0; integral(u) = 1");
    assert_accepted("domain x in [-1, 1], t in [0, 1]; field u\n", "u_t + x*u_x = 0; u = x at t = 0");
    assert_accepted("domain x in [0, 1], t in [0, 1]; field u\n", "u_t + u_x = 0; u = x at t = 0; u = -t at x = 0");
    assert_accepted(
        "domain s in [0, 9], t in [0, 1]; field V\n",
        "V_t + s^2*V_ss + s*V_s = V; V = max(s - 1, 0) at t = 1; V_s = 1 at s = 9",
    );
    assert_accepted(
        "domain x in [0, 4], y in [0, 1], t in [0, 1]; field u, v, p; let U = [u, v]\n",
        "U_t + dot(U, grad(U)) + grad(p) = lap(U); div(U) = 0; U = 0 at t = 0; U = [t*y*(1 - y), 0] at x = 0
         U = 0 at y = 0; U = 0 at y = 1; p = 0 at x = 4",
    );
}

#[test]
fn an_exact_solution_is_tested() {
    let heat = "domain x in [0, 1], t in [0, 1]; field u; param k = 1 in [1, 2]\n";
    let conditions = "; u = 0 on boundary; u = sin(pi*x) at t = 0";
    assert_accepted(heat, &format!("u_t = k*u_xx; exact u = sin(pi*x)*exp(-k*pi^2*t){conditions}"));
    assert_rejected(heat, &format!("«u_t = k*u_xx»; exact u = sin(pi*x)*exp(-pi^2*t){conditions}"), "does not satisfy");
    assert_rejected(LINE, "u_xx = 2; exact u = x^2; «u = 0 on boundary»", "by 1 at x = 1");
    assert_rejected(LINE, "u_x = 1; exact u = x; «integral(u) = 1»", "does not satisfy");
    assert_accepted(LINE, "u_x = 1; exact u = x; integral(u) = 0.5");
    assert_rejected("", "domain «x in [0, 1»]; field u; periodic x; u_xx - u = exact; exact u = x", "not periodic");
    assert_rejected(LINE, "«u_x = exact»; u = 0 at x = 0", "add `exact u");
}

#[test]
fn rejects_problems_over_the_limits() {
    let assert_exceeds_limit = |text: String, limit: &str| {
        assert!(compile_errors(&text)[0].message.contains(limit), "{:?}", compile_errors(&text)[0].message)
    };
    assert_exceeds_limit(format!("u_x = {}1{}", "(".repeat(100_000), ")".repeat(100_000)), "limit of 100");
    assert_exceeds_limit(format!("u_x = 2{}", "^x".repeat(1000)), "limit of 100");
    assert_exceeds_limit(format!("u_x = 1{}", " ".repeat(5 << 20)), "4 MiB");
    assert_exceeds_limit(format!("u_{} = 1", "x".repeat(17)), "limit of 16");
    assert_exceeds_limit("diff(u_x, x, 1e9) = 1".to_owned(), "limit of 16");
    let chain = |body: fn(usize) -> String, count| {
        (1..=count).map(|k| format!("fn f{k}(a) = {}\n", body(k - 1))).collect::<String>()
            + &format!("fn f0(a) = sin(a)\nu_x = f{count}(u)")
    };
    assert_exceeds_limit(chain(|k| format!("f{k}(f{k}(a))"), 60), "symbolic work");
    assert_exceeds_limit(chain(|k| format!("f{k}(a)"), 2000), "limit of 500");
}

#[test]
fn long_problems_are_within_the_limits() {
    let lets: String = (1..20_000).rev().map(|k| format!("let a{k} = sin(a{}) + x\n", k - 1)).collect();
    let compiled = compile(&format!("{lets}let a0 = u\nu_x = a19999 {}", "+ x*u".repeat(20_000))).unwrap();
    assert!(compiled.program.equations().tape.steps.len() < 150_000);
    assert_accepted("", &format!("u_x = {}1{}", "sin(1 + 2*-".repeat(99), ")".repeat(99)));
}
