//! Published families of PDEs, ready for raphson. Each is also a `.pde` file beside this crate's manifest.
//!
//! ```
//! let solution = raphson::solve(&raphson_equations::Burgers { g: 0.02 })?;
//! assert!(solution.value("u", &[0.0, 0.5])?.abs() < 1e-6);
//! # Ok::<(), raphson::Error>(())
//! ```

macro_rules! equations {
    ($($name:literal $file:literal => $type:ident,)*) => {
        $(raphson::include_pde!(#[doc = concat!("```text\n", include_str!(concat!("../", $file)), "```")] pub struct $type, $file);)*

        /// Each family's name and text.
        pub const ALL: &[(&str, &str)] = &[$(($name, include_str!(concat!("../", $file)))),*];
    };
}

equations! {
    "allen_cahn" "allen_cahn.pde" => AllenCahn,
    "burgers" "burgers.pde" => Burgers,
    "burgers_2d" "burgers_2d.pde" => Burgers2d,
    "burgers_grf" "burgers_grf.pde" => BurgersGrf,
    "burgers_rough" "burgers_rough.pde" => BurgersRough,
    "cavity" "cavity.pde" => Cavity,
    "cdr" "cdr.pde" => Cdr,
    "diffusion_reaction" "diffusion_reaction.pde" => DiffusionReaction,
    "fisher" "fisher.pde" => Fisher,
    "helmholtz" "helmholtz.pde" => Helmholtz,
    "hyperbolic_heat" "hyperbolic_heat.pde" => HyperbolicHeat,
    "hyperbolic_heat_mixed" "hyperbolic_heat_mixed.pde" => HyperbolicHeatMixed,
    "hyperbolic_heat_neumann" "hyperbolic_heat_neumann.pde" => HyperbolicHeatNeumann,
    "kdv" "kdv.pde" => Kdv,
    "klein_gordon" "klein_gordon.pde" => KleinGordon,
    "klein_gordon_mixed" "klein_gordon_mixed.pde" => KleinGordonMixed,
    "klein_gordon_neumann" "klein_gordon_neumann.pde" => KleinGordonNeumann,
    "kovasznay" "kovasznay.pde" => Kovasznay,
    "kuramoto_sivashinsky" "kuramoto_sivashinsky.pde" => KuramotoSivashinsky,
    "log_heat" "log_heat.pde" => LogHeat,
    "maxwell" "maxwell.pde" => Maxwell,
    "plate" "plate.pde" => Plate,
    "square_reaction" "square_reaction.pde" => SquareReaction,
    "tanh_heat" "tanh_heat.pde" => TanhHeat,
}
