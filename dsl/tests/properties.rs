//! Seeded random texts: whatever is typed, the compiler answers and does not panic.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use raphson_dsl::{Linearisation, Notation, compile, emit, render_all};

const WORDS: &str = "domain region split field complex param input let fn periodic exact guess unknown observe method at on \
    in where from and or log boundary box normal pi i x y t r u v u_x u_xx u_t v_y h h_t g k f q U ν tol judge grid grf \
    sin abs sign sqrt max if diff grad div curl lap dot dn integral jump re conj 0 1 2 .5 1e308 1e-9 -1 \
    + - * / ^ ** = < >= , : ; \n ( ) [ ] { } \"a.csv\" \" # // é ² \u{feff} \r";

const PROBLEMS: [&str; 4] = [
    "domain x in [ -1 , 1 ] , t in [ 0 , 1 ] \n field u \n param g = .5 in log [ 1e-9 , 1 ] \n input k ( x ) = abs ( x ) in grf ( sigma = 1 , tau = 2 , gamma = 2 ) \n \
     u_t + u * u_x = g * u_xx + integral ( u ) \n u = k at t = 0 \n periodic x \n method { tol = 1e-9 , grid = [ 2 , 2 ] }",
    "domain x in [ 0 , 1 ] , y in [ 0 , 2 ] ; field u , v ; let U = [ u , v ] ; region r : x ^ 2 + y < 2 and y > .5 ; \
     lap ( U ) - dot ( U , grad ( U ) ) = exact ; dot ( U , normal ) = exact on r ; curl ( U ) = 0 on r ; dn ( U ) = exact on box where x < 2 ; exact U = [ x , y ]",
    "domain x in [ 0 , 1 ] ; split x = .5 ; complex field h ; unknown k = 1 ; fn f ( q ) = if ( x < .5 , q , 2 * q ) ; guess h = i ; \
     diff ( f ( h_x ) , x ) = k * conj ( h ) ^ 2 ; jump ( [ h , f ( h_x ) ] ) = 0 at x = .5 ; h = 1 on boundary ; observe h from \"a.csv\"",
    "let q = max ( u , 0 ) * u_x ; u_t + q_x = sqrt ( g ) ** 2 ; v_y = sign ( x )",
];

fn word() -> impl Strategy<Value = &'static str> {
    prop::sample::select(WORDS.split(' ').collect::<Vec<_>>())
}

fn assert_compiles_or_reports_errors(text: &str) {
    match compile(text) {
        Err(diagnostics) => assert!(
            render_all(&diagnostics, text, "random.pde").starts_with("error: ")
                && diagnostics.iter().all(|m| !m.message.is_empty())
        ),
        Ok(compiled) => {
            assert!(compiled.explain(text, Notation::Text, Linearisation::Newton).contains("R1 = "));
            assert!(compiled.explain(text, Notation::Latex, Linearisation::Picard).contains("R_{1}"));
            assert!(
                emit::rust(&compiled.program).contains("fn equations")
                    && emit::cuda(&compiled.program).contains("equations_kernel")
            );
        }
    }
}

#[test]
fn seed_problems_compile() {
    for text in PROBLEMS {
        assert_eq!(compile(text).err().map(|diagnostics| render_all(&diagnostics, text, "seed.pde")), None);
    }
}

proptest! {
    #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_characters(text in "\\PC{0,40}") {
        assert_compiles_or_reports_errors(&text);
    }

    #[test]
    fn any_words(words in prop::collection::vec(word(), 0..24)) {
        assert_compiles_or_reports_errors(&words.join(" "));
    }

    #[test]
    fn valid_problems_with_words_changed(
        problem in prop::sample::select(&PROBLEMS[..]),
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop::option::weighted(0.9, word())), 1..3),
    ) {
        let mut words: Vec<_> = problem.split(' ').collect();
        for (index, word) in changes {
            *index.get_mut(&mut words) = word.unwrap_or_default();
        }
        assert_compiles_or_reports_errors(&words.join(" "));
    }
}
