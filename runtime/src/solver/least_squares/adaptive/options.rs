//! The tuning of one pass.

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdaptiveOptions {
    /// The fine indicator may be this multiple of the allowed indicator, since it also includes the probe points.
    pub fine_indicator_factor: f64,
    /// Time or space is refined if its indicator exceeds this fraction of the allowed one. It is below `1/√2`, so at
    /// least one is refined when their root sum of squares is too large.
    pub min_fraction_of_allowed: f64,
    /// It must also exceed this fraction of the other's indicator, since a much smaller error is often pollution.
    pub min_fraction_of_other: f64,
    /// An attempt at the first slab updates the peak norms below this indicator. A long, inaccurate attempt shows how
    /// large the fields become, which the short slabs that follow it cannot.
    pub max_first_slab_indicator: f64,
    /// A quantity whose scale exceeds this has blown up. Its square is still finite.
    pub max_scale: f64,
    /// Growth by this factor since the last long step indicates blow-up, if the time step has also collapsed.
    pub max_growth: f64,
    /// Time stepping ends when the levels differ by this fraction of a field's scale: neither has a correct digit.
    pub max_level_difference: f64,
    /// The meshes on which a fit is solved at its first guess, before its unknowns may move.
    pub max_held_mesh_count: usize,
    /// Those meshes aim at this multiple of the root of the target, which is below the weight of the observations.
    pub held_target_factor: f64,
    /// A null space counts once it shows on a slab of this fraction of the time span.
    pub null_space_step_fraction: f64,
    /// A slab in which the solution passes a jump has at most this fraction of the target, down to rounding errors.
    pub jump_target_fraction: f64,
    pub min_jump_indicator: f64,
    /// The least factor on the step that such a slab is rejected with. The jump may lie anywhere in it.
    pub min_jump_step_factor: f64,
}

impl Default for AdaptiveOptions {
    fn default() -> Self {
        Self {
            fine_indicator_factor: 3.0,
            min_fraction_of_allowed: 0.7,
            min_fraction_of_other: 0.3,
            max_first_slab_indicator: 0.3,
            max_scale: 1e100,
            max_growth: 1e3,
            max_level_difference: 0.5,
            max_held_mesh_count: 6,
            held_target_factor: 0.01,
            null_space_step_fraction: 3e-3,
            jump_target_fraction: 1e-4,
            min_jump_indicator: 1e-14,
            min_jump_step_factor: 0.25,
        }
    }
}
