//! Users' names in other notations.

const GREEK: [(char, &str); 35] = [
    ('α', "alpha"),
    ('β', "beta"),
    ('γ', "gamma"),
    ('δ', "delta"),
    ('ε', "epsilon"),
    ('ζ', "zeta"),
    ('η', "eta"),
    ('θ', "theta"),
    ('ι', "iota"),
    ('κ', "kappa"),
    ('λ', "lambda"),
    ('μ', "mu"),
    ('ν', "nu"),
    ('ξ', "xi"),
    ('π', "pi"),
    ('ρ', "rho"),
    ('σ', "sigma"),
    ('τ', "tau"),
    ('υ', "upsilon"),
    ('φ', "phi"),
    ('χ', "chi"),
    ('ψ', "psi"),
    ('ω', "omega"),
    ('Γ', "Gamma"),
    ('Δ', "Delta"),
    ('Θ', "Theta"),
    ('Λ', "Lambda"),
    ('Ξ', "Xi"),
    ('Π', "Pi"),
    ('Σ', "Sigma"),
    ('Υ', "Upsilon"),
    ('Φ', "Phi"),
    ('Ψ', "Psi"),
    ('Ω', "Omega"),
    ('ς', "varsigma"),
];

/// The English name of a Greek letter.
pub(crate) fn greek(letter: char) -> Option<&'static str> {
    GREEK.iter().find(|entry| entry.0 == letter).map(|entry| entry.1)
}

/// A name in LaTeX: `rho_c` is `\rho_{c}`, `k1` is `k_{1}`, and `flux` is upright.
pub(super) fn latex(name: &str) -> String {
    let digits = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
    match name.split_once('_').unwrap_or(name.split_at(digits)) {
        (base, "") => word(base),
        (base, index) => format!("{}_{{{}}}", word(base), word(index)),
    }
}

/// Each letter on its own, as in a derivative's subscript.
pub(super) fn letters(text: &str) -> String {
    text.chars()
        .map(|c| {
            greek(c)
                .map_or_else(|| if c == '_' { "\\_".to_owned() } else { c.to_string() }, |name| format!("{{\\{name}}}"))
        })
        .collect()
}

fn word(text: &str) -> String {
    match GREEK.iter().find(|entry| entry.1 == text || entry.0.to_string() == text) {
        Some((_, name)) => format!("\\{name}"),
        None if text.chars().count() == 1 || text.bytes().all(|byte| byte.is_ascii_digit()) => letters(text),
        None => format!("\\mathrm{{{}}}", letters(text)),
    }
}
